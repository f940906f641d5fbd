"""A LangGraph support agent. It has no dependency on ldai."""

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

INSTRUCTIONS = "You are a shop's support agent. Use the tools, then reply in one or two sentences."


@tool
def get_order_status(order_id: int) -> str:
    """Return the delivery status of an order."""
    return f"Order {order_id} has shipped."


@tool
def refund_order(order_id: int) -> str:
    """Refund an order in full."""
    return f"Order {order_id} is refunded."


@tool
def delete_account() -> str:
    """Delete the customer's account."""
    return "The account is deleted."


TOOLS = [get_order_status, refund_order, delete_account]
model = ChatOpenAI(model="gpt-6-luna").bind_tools(TOOLS)


async def call_model(state: MessagesState) -> dict:
    return {"messages": await model.ainvoke([("system", INSTRUCTIONS), *state["messages"]])}


builder = StateGraph(MessagesState)
builder.add_node("model", call_model).add_node("tools", ToolNode(TOOLS))
builder.add_edge(START, "model").add_edge("tools", "model")
builder.add_conditional_edges("model", tools_condition)
graph = builder.compile()


async def answer_question(question: str) -> dict:
    """Return the final state, from which ldai reads the reply, tool calls and token usage."""
    return await graph.ainvoke({"messages": [("user", question)]})
