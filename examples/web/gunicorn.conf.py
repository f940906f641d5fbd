def post_fork(server, worker):
    # Threads do not survive a fork, so until this call the worker sends no events.
    from clients import ld_client

    ld_client.postfork()
