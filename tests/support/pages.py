"""Reads a saved HTML report as a browser would, without one."""

from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.charts = [], "", []
        self.feed(text)
        assert not {"script", "img", "link", "iframe", "object"} & set(self.tags)
        assert "url(" not in text
        assert "@import" not in text

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        attributes = dict(attributes)
        assert attributes.get("href", "#").startswith("#")
        assert not any(name == "src" or name.startswith("on") for name in attributes)
        assert not {"nan", "inf", "nan%", "None"} & set(attributes.values())
        if attributes.get("role") == "img":
            self.charts.append(attributes["aria-label"])

    def handle_data(self, data):
        self.text += f"{data} " * (self.tags[-1:] != ["style"])
