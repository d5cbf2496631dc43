"""The only source of randomness in a simulation."""

from random import Random

_WORDS = ("the", "and", "report", "from", "number", "value", "with", "result", "table", "found")


class SeededRandom(Random):
    def draw_bool(self, probability):
        return self.random() < probability

    def draw_optional(self, probability, value):
        return value if self.draw_bool(probability) else None

    def draw_subset(self, items, probability):
        return tuple(item for item in items if self.draw_bool(probability))

    def draw_log_uniform(self, low, high):
        """Return an integer from `low` to `high`, with each order of magnitude equally likely."""
        return int(low * ((high + 1) / low) ** self.random())

    def draw_words(self, word_count):
        phrase = self.choices(_WORDS, k=7)
        return " ".join((phrase * (word_count // 7 + 1))[:word_count])
