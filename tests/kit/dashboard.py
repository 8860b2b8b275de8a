"""The metrics that the Grafana dashboard asks for."""

import json
import re
from pathlib import Path


def dashboard_metrics(*, of_learner):
    """The learner's panels are apart, since only a server that learns has their metrics."""
    dashboard = json.loads((Path(__file__).parents[2] / "deploy" / "grafana.json").read_text())
    panels = [p for p in dashboard["panels"] if p["title"].startswith("Learner") == of_learner]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    return set(re.findall(r"eyrie:(\w+)", queries))
