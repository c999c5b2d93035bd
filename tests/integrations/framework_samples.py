"""Real objects of LangChain, LlamaIndex and Haystack that all hold the same record."""

from dataclasses import asdict
from pathlib import Path

import haystack
import llama_index.core as llama
import numpy as np
from haystack.components.builders import AnswerBuilder
from haystack.components.retrievers.in_memory import InMemoryBM25Retriever
from haystack.dataclasses import ChatMessage as HaystackMessage
from haystack.document_stores.in_memory import InMemoryDocumentStore
from langchain_core import messages
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.documents import Document
from langchain_core.load import dumpd
from llama_index.core import schema
from llama_index.core.base.llms.types import TextBlock, ThinkingBlock
from llama_index.core.base.response.schema import StreamingResponse
from llama_index.core.chat_engine.types import AgentChatResponse
from llama_index.core.llms import ChatMessage, ChatResponse, CompletionResponse, MockLLM
from llama_index.core.memory import ChatMemoryBuffer

QUESTION, TEXT = "Who built the bridge?", "Mara Voss built the Orrin bridge."
TURNS = [("user", "Hi"), ("assistant", "Hello")]
EMBEDDING = [0.123456, 0.654321]

DOCUMENT = Document(TEXT, id="a", metadata={"source": "bridges.pdf"})
NODE = schema.TextNode(
    text=TEXT,
    id_="a",
    metadata={"file_name": "bridges.pdf"},
    embedding=EMBEDDING,
    relationships={schema.NodeRelationship.SOURCE: schema.RelatedNodeInfo(node_id="file")},
)
SCORED_NODE = schema.NodeWithScore(node=NODE, score=0.5)
HAYSTACK_DOCUMENT = haystack.Document(
    id="a", content=TEXT, meta={"file_path": "bridges.pdf", "type": "pdf"}, embedding=EMBEDDING
)
HAYSTACK_ANSWER = haystack.GeneratedAnswer(TEXT, QUESTION, [HAYSTACK_DOCUMENT], {})
MESSAGE = messages.AIMessage(
    [
        {"type": "reasoning", "reasoning": "Hale?"},
        *({"type": "text", "text": part} for part in (TEXT[:7], TEXT[7:])),
    ]
)
CHAIN_OUTPUT = {"input": QUESTION, "context": [DOCUMENT], "answer": TEXT}

DOCUMENTS = [
    *(DOCUMENT, (DOCUMENT, np.float32(0.5)), NODE, SCORED_NODE),
    Document(TEXT, id="a", metadata={"source": Path("bridges.pdf")}),
    llama.Document(text=TEXT, id_="a", metadata={"url": "bridges.pdf"}, embedding=EMBEDDING),
    *(HAYSTACK_DOCUMENT, HAYSTACK_DOCUMENT.to_dict(), HAYSTACK_DOCUMENT.to_dict(flatten=False)),
]
QUESTIONS = [
    messages.HumanMessage(QUESTION),
    llama.QueryBundle(QUESTION, embedding=EMBEDDING),
    ChatMessage(content=QUESTION),
    HaystackMessage.from_user(QUESTION),
]
ROWS = [
    CHAIN_OUTPUT | {"answer": MESSAGE},
    {"query": llama.QueryBundle(QUESTION), "response": llama.Response(TEXT, [SCORED_NODE])},
    HAYSTACK_ANSWER,
    {"question": QUESTION, "answers": [HAYSTACK_ANSWER]},
    {"answer_builder": {"answers": [HAYSTACK_ANSWER]}},
]
SERIALIZED_ROWS = [
    {"input": QUESTION, "context": [[dumpd(DOCUMENT), 0.5]], "answer": dumpd(MESSAGE)},
    {
        "query": llama.QueryBundle(QUESTION).to_dict(),
        "response": {"response": TEXT, "source_nodes": [SCORED_NODE.to_dict()]},
    },
    HAYSTACK_ANSWER.to_dict(),
]


def create_responses():
    blocks = [ThinkingBlock(content="Hale?"), TextBlock(text=TEXT)]
    llama_message = ChatMessage(role="assistant", blocks=blocks)
    haystack_message = HaystackMessage.from_assistant(TEXT, reasoning="Hale?")
    return [
        *(MESSAGE, MESSAGE.text, MESSAGE.content, MESSAGE.model_dump(), dumpd(MESSAGE)),
        *(messages.message_to_dict(MESSAGE), messages.AIMessageChunk(TEXT)),
        *(llama_message, llama_message.model_dump(), ChatResponse(message=llama_message)),
        *(llama.Response(TEXT), AgentChatResponse(TEXT), CompletionResponse(text=TEXT)),
        StreamingResponse(iter(()), response_txt=TEXT),
        *(haystack_message, haystack_message.to_dict(), asdict(haystack_message)),
        *({"replies": [haystack_message]}, HAYSTACK_ANSWER),
    ]


def create_histories():
    langchain_messages = messages.convert_to_messages([("system", TEXT), *TURNS])
    llama_messages = [ChatMessage(role=role, content=text) for role, text in TURNS]
    haystack_messages = [
        HaystackMessage.from_user("Hi"),
        HaystackMessage.from_assistant("Hello", reasoning="Greet."),
    ]
    store = InMemoryChatMessageHistory(messages=langchain_messages)
    return [
        *(langchain_messages, store, store.model_dump(), llama_messages, haystack_messages),
        ChatMemoryBuffer.from_defaults(llama_messages, tokenizer_fn=str.split),
        [message.model_dump() for message in llama_messages],
        [message.to_dict() for message in haystack_messages],
    ]


class FixedLLM(MockLLM):
    def complete(self, prompt, **_):
        return CompletionResponse(text=TEXT)


def create_query_engine():
    index = llama.VectorStoreIndex([NODE], embed_model=llama.MockEmbedding(embed_dim=2))
    return index.as_query_engine(llm=FixedLLM())


@haystack.component
class FixedGenerator:
    @haystack.component.output_types(replies=list[HaystackMessage])
    def run(self, query: str):
        return {"replies": [HaystackMessage.from_assistant(TEXT)]}


def create_pipeline():
    store, pipeline = InMemoryDocumentStore(), haystack.Pipeline()
    store.write_documents([HAYSTACK_DOCUMENT])
    pipeline.add_component("retriever", InMemoryBM25Retriever(store))
    pipeline.add_component("generator", FixedGenerator())
    pipeline.add_component("answer_builder", AnswerBuilder())
    pipeline.connect("retriever.documents", "answer_builder.documents")
    pipeline.connect("generator.replies", "answer_builder.replies")
    return pipeline
