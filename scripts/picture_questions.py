"""What is asked about the pictures. Bars part the questions, and brackets hold alternatives."""

import random
import re

IT = "[this/this/the] [image/image/picture/photo]"

LONG = """Describe IT. | [Can/Could/Would] you describe IT[ for me/ in depth/ fully/]? |
    [Give/Provide/Write] a [thorough/detailed/complete/long/comprehensive] description of IT. |
    Please describe everything in IT, in as much detail as [you can/possible]. |
    Tell me [about/all about/everything about] IT[ in a few paragraphs/]. |
    Explain what IT shows[ and why it might have been made/, part by part/]. |
    Describe the main subject [and its surroundings/and the setting] [in detail/carefully]. |
    Describe the [lighting/perspective/style], the composition and the [mood/atmosphere]. |
    [Analyze/Examine/Explain/Break down] IT[ step by step/ thoroughly/ in depth/]. |
    Describe the foreground first, then [the background/what lies behind it]. |
    What [do/can] you see[ here/ in IT]? [Be thorough./Give lots of detail./Take your time.] |
    List the [objects/elements/things] in IT and describe each [of them/one]. |
    Write [alt text/an audio description] for IT, [covering all the details/and make it long]. |
    Describe the [textures, patterns and materials/objects and their positions] in IT. |
    [Elaborate on/Discuss/Walk me through] the [elements/contents/key details] of IT. |
    What [is shown/is depicted/is happening] in IT? [Answer fully./Give a long answer./Elaborate.] |
    I [am blind/have low vision]. [Please tell me what is in IT./Describe IT to me.] |
    Write [a paragraph/two paragraphs/a few paragraphs/a short essay/200 words] about IT. |
    Write a careful description for [a museum catalogue/a stock photo site/an archive/a blog]. |
    Describe [the scene/what you see/the contents of IT][ in great detail/ at length/]. |
    [Describe/Summarize] IT for [someone on the phone/an artist who must paint it/a child]. |
    What does IT [show/contain]? [Include/Mention] the [colors/layout/setting] and any text. |
    [Give me/I need/I'd like] [a full breakdown/an in-depth analysis/an overview] of IT. |
    [describe this/what am i looking at? explain/explain this pic/tell me about this] |
    [Generate/Create/Compose] a [rich/descriptive/long] [caption/summary] of IT. |
    How would you describe IT[ to a friend/]? [Don't leave anything out./Go into detail.]"""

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


def ask(questions: str, chance: random.Random) -> str:
    """One of the questions, in one of its wordings."""
    question = " ".join(chance.choice(questions.split("|")).split()).replace("IT", IT)
    while "[" in question:
        question = re.sub(
            r"\[([^][]*)]", lambda match: chance.choice(match[1].split("/")), question
        )
    return question
