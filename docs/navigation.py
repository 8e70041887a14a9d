"""A hook for MkDocs, which builds the site's menu from the tables of the manual's index."""

import re
from pathlib import Path


def on_config(config):
    config.nav = [{"Roundel": "README.md"}, {"Index": "docs/README.md"}]
    for table in re.findall(r"(?m)(?:^\|.*\n)+", Path(__file__).with_name("README.md").read_text()):
        links = re.findall(r"(?m)^\| \[(.+?)\]\((.+?)\)", table)
        pages = [{title: page.removeprefix("../") if "/" in page else f"docs/{page}"} for title, page in links]
        config.nav.append({table.split("|")[1].strip(): pages})
