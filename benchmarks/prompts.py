"""What the benchmarks ask, and of which model. The bundled drafter was trained on none of it."""

from pathlib import Path

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PHOTOS = sorted((Path(__file__).parent / "photos").glob("*.jpg"))
QUESTIONS = [
    "Describe this image in detail.",
    "What is going on in this picture? Explain at length.",
    "Write a detailed caption for a reader who cannot see this.",
    "Describe the colours, shapes and background of this image in detail.",
]
CHATS = [  # none is like a template of the built-in chats
    "My sourdough keeps coming out flat. What might I be doing wrong?",
    "We land in Lisbon at six in the morning with two children. How should we spend the day?",
    "My landlord has not fixed the heating for a week. Draft a firm but polite message.",
    "Is it ever rational to buy a lottery ticket? Argue both sides.",
    "I get a KeyError when I loop over my dictionary in Python. Talk me through the usual causes.",
    "What would change on Earth if the Moon vanished tonight?",
    "A colleague takes credit for my work. I dislike conflict. Any thoughts?",
    "Make up a legend about why herons stand on one leg.",
    "A train leaves at 9:40 and takes 155 minutes. When does it arrive? Show your working.",
    "I am fifty and have never run. Get me to five kilometres.",
    "Why did so many languages borrow words from Arabic?",
    "Sell me a second-hand bicycle with a squeaky chain.",
]
MAX_TOKENS = 128
