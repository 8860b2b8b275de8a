"""What is asked about the images. Bars part the questions, and brackets hold alternatives."""

import random
import re
from functools import cache

IT = "[this/this/the] [image/image/picture/photo]"

FULLY = (
    "[in great detail/in full detail/in depth/thoroughly/at length/in as much detail as you can]"
)

# A small model gives one short sentence unless it is asked to describe, or for detail.
LONG = f"""Describe IT. | Describe IT {FULLY}. | [Please/Carefully/Now/Just] describe IT. |
    [Can/Could/Would] you [please /]describe IT[ for me/ in depth/ fully/]? |
    [Give/Provide/Write] a [thorough/detailed/complete/long/comprehensive] description of IT. |
    [Give me/I need/I'd like/Generate] a [full/detailed/very detailed/rich] description[ of IT/]. |
    [Can/Could] you [give/provide/write] a [detailed/thorough/full] description of IT? |
    [Please describe/Describe] [everything/every element/all the details] in IT. |
    Describe [the scene/what you see/what is shown/what is happening] [in detail/{FULLY}]. |
    Describe the [content/contents/visual elements/key features] of IT[ in detail/ {FULLY}/]. |
    Describe the main subject [and its surroundings/and the setting] [in detail/carefully]. |
    Describe the [lighting/perspective/style], the composition and the [mood/atmosphere] of IT. |
    Describe IT, [starting with the foreground/from left to right/from top to bottom]. |
    Describe the [textures, patterns and materials/objects and their positions] in IT in detail. |
    Describe IT, [including/with attention to] [the setting/the layout/any text/small details]. |
    Describe IT [for/to] [someone on the phone/an artist who must paint it/a student/a friend]. |
    Describe IT in [a paragraph/two paragraphs/several paragraphs/200 words/your own words]. |
    Describe IT. [Be thorough./Give lots of detail./Don't leave anything out./Be specific.] |
    [Analyze/Examine/Explain/Discuss/Break down] IT [in detail/in great detail]. |
    [Look at/Study/Analyze/Take a look at] IT and describe [it/what it shows] [in detail/{FULLY}]. |
    [Tell me about IT/Explain what IT shows/Tell me what you see] in [great /]detail. |
    In detail, [describe/explain] [IT/what IT shows/what is in IT]. |
    What [do you see/is shown/is depicted/is] in IT? Describe it [in detail/fully]. |
    [What is this/What am I looking at]? [Give/Please give] a [detailed/full] description. |
    List the [objects/elements/things] in IT and describe each [of them/one] in detail. |
    I [am blind/have low vision]. [Describe IT to me./Please give a detailed description.] |
    Write a [detailed/careful] description for [a catalogue/a stock photo site/a blog]. |
    Write a [detailed/long] description of IT [to use as alt text/for an index/for a report]. |
    [Create/Compose/Produce/Draft] [a detailed/an accurate/an objective] description of IT. |
    [Give/Provide/Write] a detailed [analysis/explanation/overview/breakdown/summary] of IT. |
    [Here is a picture/I found this online/A friend sent me this]. Describe it [in detail/fully]. |
    [Hi!/Hello,/Hey,] [can/could] you describe [this/IT] [for me/{FULLY}]? |
    How would you describe IT[ to a friend/]? [Don't leave anything out./Go into detail.] |
    Your task is to [describe IT {FULLY}/write a detailed description of IT]. |
    Describe IT so [well/precisely] that I could [draw it/recreate it/picture it] without looking. |
    [describe/pls describe] [this/this pic/the photo/it][ in detail/ for me/] |
    [Detailed/Full/Long] description[ of IT/], please. | Describe [this/it] [in detail/{FULLY}]."""

OPEN = """Tell me [about/all about/everything about] IT[ in a few paragraphs/]. |
    Explain what IT shows[ and why it might have been made/, part by part/]. |
    [Analyze/Examine/Explain/Break down] IT[ step by step/ thoroughly/ in depth/]. |
    What [do/can] you see[ here/ in IT]?[ Be thorough./ Take your time./] |
    Write [alt text/an audio description] for IT, [covering all the details/and make it long]. |
    [Elaborate on/Discuss/Walk me through] the [elements/contents/key details] of IT. |
    What [is shown/is depicted/is happening] in IT? [Answer fully./Give a long answer./Elaborate.] |
    Write [a paragraph/two paragraphs/a few paragraphs/a short essay/200 words] about IT. |
    What does IT [show/contain]? [Include/Mention] the [colors/layout/setting] and any text. |
    [Give me/I need/I'd like] [a full breakdown/an in-depth analysis/an overview] of IT. |
    [what am i looking at? explain/explain this pic/tell me about this] |
    [Generate/Create/Compose] a [rich/descriptive/long] [caption/summary] of IT."""

HELD_OUT = """Spell out for me, as fully as possible, what this snapshot contains. |
    Paint this scene in words, from the largest features to the smallest. |
    I'm cataloguing my albums and need an extensive account of this one. |
    Look closely and report all that is visible here. |
    Offer an exhaustive description of the attached photograph. |
    What has the photographer captured? A lengthy reply is welcome. |
    My screen is broken, so talk me through this shot in full. |
    Describe the subject of this photograph, its appearance and where it is. |
    Put this photograph into words, and be generous with the details. |
    What would a careful observer notice here? Describe all of it. |
    Characterize this scene at some length. | Go over this photograph and describe each part."""

_SCENE = """What is [in IT/this/the main subject]? | Where could this [be/have been taken]? |
    What is the most [striking/unusual/interesting] thing here, and why? | Caption IT briefly. |
    What [colors stand out/is in the background/is in the center/is on the left]? |
    Write a [short story/poem/social media post/product listing] [inspired by/based on] IT. |
    Is there any text in IT? | Are there any [people/animals] here? What are they doing? |
    What [time of day/season] is it? Explain your reasoning. | What mood does IT convey, and how? |
    How many [objects/things] can you count? Name them. | What is this [used for/made of]? |
    Is this [indoors or outdoors/a photograph or a drawing]? How can you tell? |
    Suggest [a title/five keywords] for IT. | How could IT be improved? |
    What can you [infer from/teach me about the subject of] IT?"""
_READING = """[Read/Transcribe/Extract] [the/all the] text[ in IT/]. | What does [it/this] say? |
    What kind of [document/text] is this, and who is it for? | Explain this in simple words."""
SPECIFIC = {
    "photo": _SCENE,
    "cut-out": _SCENE,
    "drawing": _SCENE + "| What style is this drawn in? | Describe this [illustration/artwork].",
    "document": _READING
    + """| Summarize this [document/page/text]. | What are the [main/key] points? |
        What is the [title/topic]? | Convert this page to Markdown. | Write a reply to this.""",
    "receipt": _READING
    + """| What is the [total/date/most expensive item]? | List the items and their prices. |
        Turn this receipt into [JSON/a table]. | [Explain/Summarize] this [bill/receipt].""",
    "sign": _READING + "| What does this sign mean? | Where would I see this sign, and why?",
    "chart": """[Explain/Summarize/Interpret/Analyze] [this data/these figures][ in detail/]. |
        Which [value/category] is the [highest/lowest]? | What [trends/patterns] do you see? |
        Convert this to [a Markdown table/CSV/JSON]. | What is the title? | List all the values. |
        What conclusions can be drawn from this? | Write a short report on these numbers. |
        Compare the [first and last/largest and smallest] values.""",
}

FOLLOW_UPS = """Tell me more[ about the background/ about the main subject/]. | Why is that? |
    What else [do you see/stands out]? | Can you [go into more detail/expand on that]? |
    [Summarize/Rewrite] that [in one sentence/as a list/for a child]. | What colors are used? |
    Now describe [the whole picture/the layout/the smaller details]. | Did you miss anything? |
    Thanks. Now write [a caption/a short story/a title] for it. | Are you sure? Look again."""

PAIRS = """[Compare/Describe] [these two/both] [images/pictures][ in detail/]. |
    What are the [differences/similarities] between these [images/pictures]? |
    Describe the first image, then the second. | What do these have in common? Explain."""


@cache
def split(questions: str) -> tuple[str, ...]:
    return tuple(" ".join(question.split()) for question in questions.split("|"))


def ask(questions: str, chance: random.Random) -> str:
    """One of the questions, in one of its wordings."""
    question = chance.choice(split(questions)).replace("IT", IT)
    while "[" in question:
        question = re.sub(
            r"\[([^][]*)]", lambda match: chance.choice(match[1].split("/")), question
        )
    return question
