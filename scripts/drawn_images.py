"""Documents, signs and charts with made-up contents, drawn with Pillow."""

import calendar
import random
import textwrap
from pathlib import Path

from base_images import DRAWN, Label, LabelledImage
from PIL import Image, ImageDraw, ImageFont

PAPERS = ["white", "white", "white", "ivory", "whitesmoke", "linen", "aliceblue"]
INKS = ["steelblue", "darkorange", "seagreen", "firebrick", "purple", "goldenrod", "teal", "navy"]
NAMES = ["Anna Lee", "John Smith", "Maria Garcia", "David Okafor", "Priya Shah", "Tom Becker"]
FIRMS = ["Green Market", "Northwind Ltd", "City Library", "Sunrise Hotel", "Oak Street School"]
GOODS = "Bread Milk Eggs Rice Soap Pasta Apples Cheese Juice Salad Pizza Soup Batteries Notebook"
MEASURES = ["Sales", "Revenue", "Visitors", "Population", "Rainfall", "Energy Use", "Exports"]
GROUPS = {
    "Country": "France Japan Brazil India Canada Kenya Germany Mexico",
    "Month": "Jan Feb Mar Apr May Jun Jul",
    "Year": "2016 2017 2018 2019 2020 2021 2022",
    "Region": "North South East West Central Coast",
    "City": "London Tokyo Paris Chicago Sydney Cairo",
    "Department": "Finance Support Design Legal Research Retail",
}
SIGNS = """NO PARKING / Vehicles will be towed | OPEN / Monday to Friday / 9 am - 5 pm |
    CAUTION / Wet floor | SUMMER SALE / Up to 50% off / This weekend only | ROAD CLOSED / Detour |
    Welcome to / Lake View Park | EMERGENCY EXIT / Keep clear | FOR RENT / Two bedrooms / 555-0142 |
    Live Music / Saturday at 8 pm / Free entry | DANGER / High voltage / Keep out |
    Happy Birthday / Emma! | Gate 12 / Departures | Please be quiet / Exam in progress |
    Farmers Market / Fresh and local / Every Sunday | Never stop / learning | HELP WANTED"""
ARTICLES = {
    "Quarterly Review": """Revenue grew faster than we expected. Most new customers came from
        online advertising. Shipping costs remain our largest problem. We will hire four engineers
        in the spring. The board meets again in June.""",
    "Healthy Habits": """Sleep for at least seven hours. Eat fruit and vegetables every day. A short
        walk lowers stress. Drink water instead of sweet drinks. See a doctor once a year.""",
    "The Water Cycle": """The sun heats the oceans and water evaporates. Vapor cools and forms
        clouds. Rain and snow fall on the land. Rivers carry the water back to the sea.""",
    "Notice to Residents": """The elevator will be repaired next week. Water will be off on Tuesday
        morning. Please keep the hallways clear. We apologize for the inconvenience.""",
    "Project Plan": """Interview users and collect requirements. Build a first prototype by March.
        Test it with a small group. Launch in September. Measure the results every month.""",
    "Tomato Soup": """Chop two onions and fry them in oil. Add six tomatoes and a cup of stock.
        Simmer for twenty minutes. Blend until smooth. Season and serve with bread.""",
    "Online Safety": """Use a different password for each account. Install updates promptly. Do not
        open unexpected attachments. Keep a backup of important files.""",
    "History of the Town": """The town was founded in 1820 beside the river. The railway brought
        factories and workers. A fire destroyed the market in 1904. Today most people work in
        tourism.""",
}


class Page:
    """A sheet that is written from the top down. Positions are fractions of its sides."""

    def __init__(self, size: tuple[int, int], fonts: list[Path], chance: random.Random) -> None:
        self.chance = chance
        self.image = Image.new("RGB", size, chance.choice(PAPERS))
        self.pen = ImageDraw.Draw(self.image)
        self.top = 0.07
        self._font = chance.choice(fonts)

    def at(self, x: float, y: float) -> tuple[float, float]:
        return x * self.image.width, y * self.image.height

    def put(
        self, x: float, y: float, text: str, size: int, anchor: str = "lm", ink: str = "black"
    ) -> None:
        """The type shrinks until the text fits on the sheet."""
        room, _ = self.at({"l": 0.97 - x, "m": 0.92, "r": x}[anchor[0]], 0)
        while (font := ImageFont.truetype(self._font, size)).getlength(text) > room and size > 8:
            size -= 1
        self.pen.text(self.at(x, y), text, ink, font, anchor)

    def title(self, text: str, size: int = 40) -> None:
        self.put(0.5, self.top, text, size, "mm", self.chance.choice(["black", "black", *INKS]))
        self.top += 2 * size / self.image.height

    def write(self, text: str, size: int = 26) -> None:
        for line in textwrap.wrap(text, int(1.45 * self.image.width / size)):
            self.put(0.07, self.top, line, size)
            self.top += 1.35 * size / self.image.height
        self.top += 0.7 * size / self.image.height


def article(page: Page) -> None:
    for heading in page.chance.sample(list(ARTICLES), page.chance.randint(1, 2)):
        page.title(heading)
        page.write(" ".join(ARTICLES[heading].split()))
        page.top += 0.04


def letter(page: Page) -> None:
    reader, writer = page.chance.sample(NAMES, 2)
    subject = page.chance.choice(list(ARTICLES))
    page.title(page.chance.choice(FIRMS))
    body = " ".join(ARTICLES[subject].split())
    closing = page.chance.choice(["Sincerely,", "Best regards,", "Yours truly,"])
    for text in (
        _date(page.chance),
        f"Subject: {subject}",
        f"Dear {reader},",
        body,
        closing,
        writer,
    ):
        page.write(text)


def note(page: Page) -> None:
    """Handwriting on ruled paper."""
    heading = page.chance.choice(list(ARTICLES))
    lines = textwrap.wrap(" ".join(ARTICLES[heading].split()), 32)
    if page.chance.random() < 0.3:
        heading, lines = "Shopping list", page.chance.sample(GOODS.split(), 6)
    ink = page.chance.choice(["black", "navy", "dimgray"])
    for row, line in enumerate([heading, *lines][:9], 1):
        page.pen.line((page.at(0, row / 10), page.at(1, row / 10)), "lightsteelblue")
        page.put(page.chance.uniform(0.05, 0.09), row / 10 - 0.005, line, 38, "ls", ink)


def receipt(page: Page) -> None:
    page.title(page.chance.choice(FIRMS))
    page.write(f"{page.chance.choice(['Receipt', 'Invoice'])} #{page.chance.randint(1000, 9999)}")
    page.write(_date(page.chance))
    goods = page.chance.sample(GOODS.split(), page.chance.randint(3, 8))
    cents = {name: page.chance.randint(99, 1500) for name in goods}
    cents["Tax"] = sum(cents.values()) * 8 // 100
    cents["TOTAL"] = sum(cents.values())
    for name, price in cents.items():
        page.put(0.93, page.top, f"${price / 100:.2f}", 26, "rm")
        page.write(name)
    page.title("Thank you!", 28)


def slide(page: Page) -> None:
    heading = page.chance.choice(list(ARTICLES))
    page.pen.rectangle((page.at(0, 0.94), page.at(1, 1)), page.chance.choice(INKS))
    page.top = 0.12
    page.title(heading, 52)
    for sentence in ARTICLES[heading].split(".")[: page.chance.randint(3, 4)]:
        page.write("• " + " ".join(sentence.split()), 32)


def sign(page: Page) -> None:
    lines = page.chance.choice(SIGNS.split("|")).split("/")
    board, ink = page.chance.sample([page.chance.choice(INKS), "white"], 2)
    page.pen.rounded_rectangle((page.at(0.02, 0.03), page.at(0.98, 0.97)), 30, board, ink, 8)
    for row, line in enumerate(lines, 1):
        page.put(0.5, row / (len(lines) + 1), line.strip(), 84 if row == 1 else 52, "mm", ink)


def table(page: Page) -> None:
    group, labels = _group(page.chance)
    measures = page.chance.sample(MEASURES, page.chance.randint(2, 3))
    page.title(f"{measures[0]} by {group}")
    rows = [[label, *(str(page.chance.randint(5, 900)) for _ in measures)] for label in labels]
    width, height = 0.9 / (len(measures) + 1), 0.75 / (len(rows) + 1)
    for row, cells in enumerate([[group, *measures], *rows]):
        for column, cell in enumerate(cells):
            x, y = 0.05 + column * width, 0.18 + row * height
            box = page.at(x, y), page.at(x + width, y + height)
            page.pen.rectangle(box, None if row else "lightsteelblue", "gray")
            page.put(x + width / 2, y + height / 2, cell, 26, "mm")


def bars(page: Page) -> None:
    points = _plot(page)
    inks = page.chance.sample(INKS, page.chance.choice((1, len(points))))
    for number, (x, y) in enumerate(points):
        box = page.at(x - 0.04, y), page.at(x + 0.04, 0.85)
        page.pen.rectangle(box, inks[number % len(inks)])


def curve(page: Page) -> None:
    points = [page.at(*point) for point in _plot(page)]
    ink = page.chance.choice(INKS)
    page.pen.line(points, ink, 4)
    for x, y in points:
        page.pen.ellipse((x - 6, y - 6, x + 6, y + 6), ink)


def pie(page: Page) -> None:
    group, labels = _group(page.chance)
    page.title(f"Share of {page.chance.choice(MEASURES)} by {group}")
    cuts = [0, *sorted(page.chance.sample(range(4, 100, 4), len(labels) - 1)), 100]
    (x, y), radius = page.at(0.32, 0.56), 0.27 * page.image.width
    box = x - radius, y - radius, x + radius, y + radius
    for row, ink in enumerate(page.chance.sample(INKS, len(labels))):
        start, end, top = cuts[row], cuts[row + 1], 0.3 + 0.09 * row
        page.pen.pieslice(box, 3.6 * start, 3.6 * end, ink, "white")
        page.pen.rectangle((page.at(0.64, top - 0.02), page.at(0.67, top + 0.02)), ink)
        page.put(0.69, top, f"{labels[row]} {end - start}%", 26)


LAYOUTS = [  # what draws it, its kind, its size and how many
    (article, "document", (724, 900), 16),
    (letter, "document", (724, 900), 14),
    (note, "document", (720, 600), 20),
    (receipt, "receipt", (480, 880), 14),
    (slide, "document", (1024, 576), 14),
    (sign, "sign", (720, 500), 18),
    (table, "chart", (860, 560), 15),
    (bars, "chart", (800, 600), 18),
    (curve, "chart", (900, 560), 14),
    (pie, "chart", (800, 600), 12),
]


def draw_all(
    typefaces: list[Path], hands: list[Path], chance: random.Random
) -> list[LabelledImage]:
    images = []
    for layout, kind, size, count in LAYOUTS:
        for _ in range(count):
            page = Page(size, hands if layout is note else typefaces, chance)
            layout(page)
            image = page.image
            if kind != "chart" and chance.random() < 0.35:  # as if photographed on a desk
                desk = chance.choice(["dimgray", "sienna", "tan"])
                tilt = chance.uniform(-5, 5)
                image = image.rotate(tilt, Image.Resampling.BICUBIC, expand=True, fillcolor=desk)
                image.thumbnail(size)
            images.append(LabelledImage(image, Label(kind, DRAWN, has_text=True)))
    return images


def _date(chance: random.Random) -> str:
    month = calendar.month_name[chance.randint(1, 12)]
    return f"{month} {chance.randint(1, 28)}, {chance.randint(1995, 2024)}"


def _group(chance: random.Random) -> tuple[str, list[str]]:
    group = chance.choice(list(GROUPS))
    return group, GROUPS[group].split()[: chance.randint(3, 7)]


def _plot(page: Page) -> list[tuple[float, float]]:
    """Draws a chart's title, axes and numbers, and returns where its marks belong."""
    group, labels = _group(page.chance)
    page.title(f"{page.chance.choice(MEASURES)} by {group}", 34)
    unit = page.chance.choice((1, 1, 5, 10))
    for tick in range(0, 101, 20):
        y = 0.85 - 0.0068 * tick
        page.pen.line((page.at(0.11, y), page.at(0.95, y)), "lightgray" if tick else "black")
        page.put(0.1, y, str(tick * unit), 20, "rm")
    page.put(0.53, 0.95, group, 22, "mm")
    values = [page.chance.randint(8, 95) for _ in labels]
    if page.chance.random() < 0.5:
        values.sort(reverse=page.chance.random() < 0.3)
    points = []
    for column, (label, value) in enumerate(zip(labels, values, strict=True)):
        x, y = 0.11 + 0.84 * (column + 0.5) / len(labels), 0.85 - 0.0068 * value
        page.put(x, 0.885, label, 20, "mm")
        page.put(x, y - 0.035, str(value * unit), 20, "mm")
        points.append((x, y))
    return points
