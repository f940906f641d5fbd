"""The readers of every format, in the order in which they are tried.

A reader returns `None` for a shape that is not its own. Where shapes overlap, the more specific
reader comes first.
"""

from ldai._messages.parsing import anthropic, exports, frameworks, google, openai

# A reader gets the parts whose `type` matches its regular expression. "" stands for no type.
PART_READERS = (
    (anthropic.read_bedrock_part, ""),
    (frameworks.read_pydantic_ai_part, ""),
    (frameworks.read_llama_index_part, ""),
    (google.read_gemini_part, ""),
    (frameworks.read_vercel_file, "file|file-url|(image|file)-(data|.*id|.*reference)"),
    (frameworks.read_langchain_part, ".*tool_(call|result)|text-plain|reasoning_content"),
    (frameworks.read_langchain_part, "non_standard|image|audio|video|file|document|media"),
    (openai.read_chat_part, "text|refusal|file|.+_url|(in|out)put_(audio|video)"),
    (anthropic.read_anthropic_part, ".*tool_(use|result)|.*thinking|image|document"),
    (exports.read_opentelemetry_part, "text|transcription|.*tool_call_response"),
    (exports.read_opentelemetry_part, "blob|uri|binary|image-url|file"),
    (google.read_interactions_part, "thought|.+_result|(?!function_).+_call"),
    (frameworks.read_vercel_part, "tool-.+|dynamic-tool|step-start"),
    (openai.read_responses_part, "(input|output|summary)_.+|computer_screenshot|reasoning"),
    (openai.read_responses_part, ".+_call(_output)?"),
)

# A reader gets the entries of a conversation that have any of its fields.
MESSAGE_READERS = (
    (exports.read_deepeval_message, {"tools_called", "retrieval_context"}),
    (anthropic.read_bedrock_message, {"content"}),
    (frameworks.read_pydantic_ai_message, {"kind"}),
    (frameworks.read_llama_index_message, {"blocks"}),
    (frameworks.read_vercel_message, {"parts"}),
    (google.read_gemini_message, {"parts", "author"}),
    (exports.read_openinference_message, {"message", "message.role"}),
    (frameworks.read_autogen_message, {"source"}),
    (frameworks.read_langchain_message, {"type"}),
    (openai.read_chat_message, {"role"}),
    (google.read_interactions_message, {"type"}),
    (openai.read_agents_message, {"raw_item"}),
    (exports.read_sharegpt_message, {"from"}),
)

# Each returns the entries of a request, an agent's state or a trace.
CONVERSATION_READERS = (
    exports.open_deepeval_conversation,
    google.open_gemini_conversation,
    frameworks.open_langchain_conversation,
    openai.open_chat_conversation,
    exports.open_opentelemetry_conversation,
    openai.open_responses_conversation,
    exports.open_sharegpt_conversation,
)

# Each takes a response's fields and the response itself, and returns its choices.
RESPONSE_READERS = (
    anthropic.open_bedrock_response,
    frameworks.open_pydantic_ai_response,
    google.open_gemini_response,
    frameworks.open_langchain_response,
    openai.open_chat_response,
    exports.open_opentelemetry_response,
    google.open_interactions_response,
    openai.open_responses_response,
    openai.open_agents_response,
)
