"""Run with: gunicorn --preload django_bot:application, which also reads gunicorn.conf.py."""

from clients import ai, journal
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from django.urls import path
from knowledge import search
from ldclient import Context

from ldai import BackgroundEvaluator

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1", "localhost"])
# A gunicorn worker exits normally, so the exit handler delivers the last scores.
background = BackgroundEvaluator(journal=journal)


def chat(request):
    user, question = request.GET["user"], request.GET["question"]
    documents = search(question)
    model = ai.create_model("support-bot", Context.create(user), variables={"documents": documents})
    if model is None:
        return JsonResponse({"detail": "The bot is switched off."}, status=503)
    reply = model.run(question, background=None)
    judged = background.submit(
        model.config.evaluator,
        question,
        reply.content,
        tracker=reply.tracker,
        session_id=request.GET.get("session", user),
        documents=documents,
    )
    return JsonResponse({"answer": reply.content, "judged": judged})


urlpatterns = [path("chat", chat)]
application = get_wsgi_application()
