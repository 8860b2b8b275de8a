"""Text-only prompts to train on when the user gives no data. The target writes the completions.

A template's braces name the lists in WORDS that fill them. Bars separate the items.
"""

import random
import re

NUM_CHATS = 4000
FOLLOW_UP_SHARE = 0.2

WORDS = {
    "subject": """photosynthesis | inflation | gravity | the water cycle | machine learning | DNA |
        climate change | the French Revolution | the Roman Empire | democracy | the internet |
        the immune system | evolution | compound interest | quantum computing | plate tectonics |
        the stock market | electricity | the Cold War | the Renaissance | encryption | jazz |
        supply and demand | the solar system | stoicism | nuclear power | the printing press |
        human memory | cloud computing | the Silk Road | probability | copyright | vaccination |
        the Industrial Revolution | calculus | ancient Egypt | fermentation | social media""",
    "task": """bake bread | learn Spanish | prepare for a job interview | change a flat tire |
        save for a house | train for a marathon | write a cover letter | grow tomatoes |
        sleep better | start a small business | make pancakes | train a puppy | study for an exam |
        give a presentation | back up my laptop | paint a room | play the guitar | cook rice |
        ask for a raise | make a monthly budget | meditate | build a website | buy a used car |
        remove a wine stain | plan a wedding | make friends in a new city | write a novel""",
    "trouble": """I keep putting off my work | My phone battery drains quickly | I feel burnt out |
        My neighbor plays loud music at night | I get nervous when I speak in public |
        My houseplants keep dying | I had an argument with my best friend | My Wi-Fi is slow |
        My child won't eat vegetables | I can't decide between two job offers |
        I spend more than I earn | My team keeps missing deadlines | My back hurts at my desk""",
    "things": """healthy breakfasts | birthday gifts | weekend hobbies | science projects |
        names for a bakery | team-building activities | classic novels | home exercises |
        ways to save energy | interview questions | vegetarian dinners | blog topics | board games |
        marketing strategies | rainy-day activities | good habits | famous inventions""",
    "pair": """Python and Java | renting and buying | a virus and a bacterium | tea and coffee |
        weather and climate | stocks and bonds | TCP and UDP | cats and dogs | RAM and storage |
        electric and gasoline cars | remote and office work | mass and weight | SQL and NoSQL |
        capitalism and socialism | running and cycling | solar and wind power | a list and a set""",
    "place": """Paris | Japan | New York | Brazil | Iceland | Rome | India | Kenya | Australia |
        Mexico City | Canada | London | Thailand | Morocco | the Alps | China | Greece""",
    "hero": """a lonely robot | a young wizard | an old sailor | a curious fox | a detective |
        a shy dragon | a tired nurse | a little girl | a time traveler | a stubborn farmer""",
    "plot": """finds a hidden door | gets lost in a storm | makes an unlikely friend |
        receives a strange letter | learns to be brave | returns home after many years""",
    "theme": "autumn | the sea | friendship | the night sky | home | rain | love | growing old",
    "reader": "my manager | a customer | my landlord | a professor | my team | an old friend",
    "errand": """ask for more time | apologize for a mistake | say thank you | arrange a meeting |
        decline an invitation | follow up on my last message | say that I am moving away""",
    "tone": "formal | friendly | concise | polite | persuasive | simple | cheerful | professional",
    "audience": "a five-year-old | a beginner | a high school student | my grandmother | an expert",
    "language": "Python | Python | JavaScript | Java | C++ | Go | Rust",
    "job": """reverses a string | checks whether a number is prime | sorts a list of numbers |
        computes a factorial | returns the nth Fibonacci number | counts the words in a file |
        removes duplicates from a list | does a binary search | checks for a palindrome |
        merges two sorted lists | converts Celsius to Fahrenheit | validates an email address""",
    "snippet": """def mean(xs): return sum(xs) / len(x) | print([n * n for n in range(10) if n % 2])
        | SELECT city, COUNT(*) FROM users GROUP BY city; | const total = xs.reduce((a, b) => a + b)
        | for f in *.txt; do wc -l "$f"; done | for (int i = 0; i <= n; i++) sum += a[i];""",
    "passage": """The council voted on Tuesday to build a new library near the station. Work starts
        in May and should take two years. Some residents worry about traffic and the cost. |
        Bees carry pollen from flower to flower, and many crops depend on them. Their numbers have
        fallen in recent decades because of disease, pesticides and the loss of meadows. |
        hey, cant make it tomorrow, something came up at work. can we do friday instead? sorry |
        Sales rose by 12% last quarter, mostly from online orders. Shipping costs rose too, so
        profit was flat. The company plans to open a second warehouse next year. |
        Me and my brother goes to the lake every summer. Last year we catched three fish and it
        was raining all the time, but we still has a lot of fun. |
        The hotel was clean and the staff were kind, but our room faced a noisy street. Breakfast
        was excellent. I would stay again if the price were lower. |
        In a study of 500 adults, those who walked for half an hour a day slept better and felt
        less stress. The authors warn that the study lasted only eight weeks. |
        Maria opened the door and stopped. The house was just as she had left it ten years before,
        except for the dust and a single envelope on the kitchen table.""",
    "name": "Tom | Sara | Priya | Ahmed | Lucy | Chen | Diego | Emma",
    "goods": "apples | books | pencils | tickets | cookies | stamps",
    "few": "3 | 4 | 5 | 6 | 7 | 8 | 10",
    "many": "12 | 15 | 20 | 24 | 36 | 45 | 60 | 80 | 120",
    "style": """ | | | | Be specific. | Give examples. | Keep it short. | Use bullet points. |
        Please go into detail. | Use plain language. | Thanks!""",
}

TEMPLATES = """Explain {subject} to {audience}. | What is {subject}? {style} |
    Why does {subject} matter? {style} | Tell me about {subject}. {style} |
    Write a short essay on {subject}. | What do people often get wrong about {subject}? |
    Give me {few} facts about {subject}. | Can you help me understand {subject}? {style} |
    How do I {task}? {style} | I want to {task}. Where should I start? {style} |
    Give me a step-by-step guide on how to {task}. | What's the best way to {task}? {style} |
    What are {few} mistakes to avoid when I {task}? | {trouble}. What should I do? {style} |
    {trouble}. Any advice? {style} | Hi! {trouble}, and I could use {few} tips. |
    List {few} {things}. {style} | Suggest some {things} for {audience}. |
    What is the difference between {pair}? {style} | Compare {pair}. {style} |
    Plan a {few}-day trip to {place}. | What is {place} known for? {style} |
    Write a story about {hero} who {plot}. | Tell me a bedtime story in which {hero} {plot}. |
    Write a {tone} poem about {theme}. | Pretend you are {hero}. Tell me about {theme}. |
    Write a {tone} email to {reader} to {errand}. | Draft a message to {reader} to {errand}. |
    Write a {language} function that {job}. | Show me {language} code that {job}, and explain it. |
    What does this code do?\n\n{snippet} | Is there a bug here? {style}\n\n{snippet} |
    {name} has {many} {goods} and gives away {few}. How many are left? Explain your answer. |
    {name} buys {few} {goods} at ${many} each. What is the total cost? Think step by step. |
    A train travels at {many} km/h for {few} hours. How far does it go? |
    Solve for x, showing your work: {few}x + {many} = {many} |
    Summarize this text. {style}\n\n{passage} | Rewrite this to be more {tone}:\n\n{passage} |
    {passage}\n\nCorrect any mistakes in the text above. | {passage}\n\nExplain this to {audience}.
    """

FOLLOW_UPS = """Can you give me an example? | Tell me more. | Make it shorter. | Why is that? |
    Can you make that more {tone}? | Now say it again for {audience}. | What else should I know? |
    Summarize that in {few} bullet points. | I don't follow. Can you put it another way? |
    Thanks! Can you expand on the last part? | Are you sure? Check it again. | Try another version.
    """


def built_in_chats() -> list[list[str]]:
    """Distinct conversations, the same on every call. Each is its one to three user turns."""
    chance = random.Random(0)
    templates, follow_ups = _items(TEMPLATES), _items(FOLLOW_UPS)
    words = {name: _items(text) for name, text in WORDS.items()}

    def fill(template: str) -> str:
        text = re.sub(r"\{(\w+)\}", lambda slot: chance.choice(words[slot[1]]), template)
        return text.replace(" \n", "\n").strip()

    # Openings are distinct, so that a template with few fillings is not seen again and again.
    chats: dict[str, list[str]] = {}
    while len(chats) < NUM_CHATS:
        num_follow_ups = chance.choice((1, 1, 2)) if chance.random() < FOLLOW_UP_SHARE else 0
        turns = [fill(chance.choice(templates))]
        turns += map(fill, chance.sample(follow_ups, num_follow_ups))
        chats.setdefault(turns[0], turns)
    return chance.sample(list(chats.values()), NUM_CHATS)


def _items(text: str) -> list[str]:
    """An indented line continues the one above it."""
    return [re.sub(r"\n +", " ", item).strip() for item in text.split("|")]
