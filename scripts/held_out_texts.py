"""Text-only prompts for validation, unlike the templates of the built-in chats."""

_PROMPTS = """I have eggs, spinach and half an onion. Dinner ideas? | why do cats knead blankets |
    Is it safe to eat chicken that sat out overnight? | Who was Ada Lovelace? |
    My sister is getting married and I'm giving the toast. Help me with the opening. |
    Recommend a film for someone who loved Jurassic Park. | How come the sky is red at sunset? |
    Translate into French: the museum is closed on Mondays. | Where does chocolate come from? |
    Packing for a week of camping in October, what am I likely to forget? |
    The kitchen tap has been dripping since Sunday. Could I fix it myself? |
    What happens to your body when you stop drinking alcohol? | Recap the plot of Hamlet. |
    When should I use "affect" rather than "effect"? | Invent a riddle whose answer is a candle. |
    git says I have a detached HEAD, did I lose my work? | Describe a perfect Sunday morning. |
    I need a spreadsheet formula that adds column B wherever column A says "paid". |
    Argue that schools should start later in the morning. | Are sharks older than trees? |
    Our dog died yesterday and the house feels so empty. | Teach me the rules of chess. |
    We're four people and the bill is $86. With a 15% tip, what does each of us owe? |
    Come up with a slogan for a bicycle repair shop, and say why it works. |
    How does a refrigerator keep things cold? | If the moon vanished, what would change? |
    I'm selling an oak dining table with six chairs. Word the advert for me. |
    Which vegetables freeze well, and which turn to mush? | Quiz me on European capitals. |
    Should I repay my student loan early or build an emergency fund first? |
    What does the saying "don't count your chickens" mean? | Good morning! How are you today? |
    Put together an agenda for a half-hour meeting about our office move. |
    My flight was cancelled and the airline won't answer. Do I have any rights? |
    Continue this: The lighthouse had been dark for years, until one night |
    Rank walking, swimming and yoga for someone with bad knees. | Why did the Titanic sink? |
    I keep getting "KeyError: 'id'" after loading a JSON file. | How are tornadoes formed? |
    Leave a two-star review of a pizza place that delivered an hour late. |
    Is it rude to bring my own food to a dinner party? | What can you help me with? |
    Got a text saying my parcel is held and I must pay a fee. Scam? |
    Describe the smell and sound of a busy fish market. | Do goldfish really forget everything? |
    My toddler wakes at five every day. Will it ever end? | Make up a limerick about a penguin. |
    Outline a forty-minute lesson on fractions. | What does an electrician do all day? |
    A coworker takes credit for my ideas, and I'd like to raise it without a fight. |
    Out of buttermilk halfway through a recipe, what can stand in for it? |
    Walk me through what happens at a first dental check-up. | Who built Machu Picchu, and why? |
    Turn these notes into a bio: nurse, 12 years, Leeds, two kids, runs a choir. |
    The car squeals whenever I brake. How worried should I be? | Define irony. |
    In your opinion, is it ever right to tell a lie? | How is glass recycled? |
    Script a short dialogue between a waiter and an indecisive guest."""

PROMPTS = [" ".join(prompt.split()) for prompt in _PROMPTS.split("|")]
