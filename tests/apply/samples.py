from envfarm.harness.apply.merge import merge

M = "# ... existing code ...\n"

SHOP = '''\
"""Prices."""

import math

RATE = 0.2


class Cart:
    def __init__(self):
        self.items = []

    def total(self):
        if not self.items:
            return 0
        net = sum(self.items)
        return net

    def mean(self):
        if not self.items:
            return 0
        return self.total() / len(self.items)


def rounded(price):
    cents = price * 100
    return math.floor(cents) / 100
'''

TAXED = SHOP.replace("        return net\n", "        tax = net * RATE\n        return net + tax\n")
TAX = """\
        net = sum(self.items)
        tax = net * RATE
        return net + tax

    def mean(self):
"""

# Either method could be meant.
AMBIGUOUS = f"{M}        if not self.items:\n            log()\n            return 0\n{M}"
LOGGED = "            log()\n            return 0".join(SHOP.rsplit("            return 0", 1))


def merged(sketch, text=SHOP, path="shop.py"):
    return merge(path, text.encode(), sketch).data.decode()
