"""Reading a kernel's PTX or SASS as a graph of instructions.

As a program, it compiles the Mosaic kernels of a layer for an H100. To dump their code takes a process of its own,
since a kernel that is found in a cache leaves none.
"""

import re
import sys

from tests.ops.test_fused_compiled import compiled_layer

_LABEL = re.compile(r"(\$L__BB\w+|\.L_x_\d+):")
_BRANCH = re.compile(r"(@\S+ )?(?:bra\S*|BRA\S*) (?:(\S+), )?[`(]*(\$L__BB\w+|\.L_x_\d+)")


class Code:
    def __init__(self, text):
        lines = (" ".join(re.sub(r"^.*?/\*\w+\*/|//.*", "", line).split()) for line in text.splitlines())
        self.lines = [line for line in lines if line]
        labels = {found[1]: index for index, line in enumerate(self.lines) if (found := _LABEL.match(line))}
        self.successors = []
        for index, line in enumerate(self.lines):
            goes_on = index + 1 < len(self.lines) and not re.match(r"ret;|EXIT", line)
            targets = []
            if branch := _BRANCH.match(line):
                goes_on, targets = bool(branch[1] or branch[2]), [labels[branch[3]]]
            self.successors.append([index + 1, *targets] if goes_on else targets)

    def find(self, pattern):
        return {index for index, line in enumerate(self.lines) if re.search(pattern, line)}

    def after(self, starts, avoiding=frozenset()):
        """All that can run after one of `starts`, on a path through none of `avoiding`."""
        seen, todo = set(), list(starts)
        while todo:
            new = set(self.successors[todo.pop()]) - seen - avoiding
            seen |= new
            todo += new
        return seen

    def always_between(self, first, middle, last):
        """Whether `last` can follow `first`, and only by way of `middle`."""
        starts, ends = self.find(first), self.find(last)
        return bool(self.after(starts) & ends) and not self.after(starts, self.find(middle)) & ends

    def loop(self, pattern, avoiding):
        """What runs between two matches of `pattern`, on paths that do not go by `avoiding`."""
        members, exits = self.find(pattern), self.find(avoiding)
        onward = self.after(members, exits)
        while leading_back := {index for index in onward - members if members.intersection(self.successors[index])}:
            members |= leading_back
        return [self.lines[index] for index in sorted(members)]


if __name__ == "__main__":
    width, hidden, activation, use_bias = sys.argv[1:]
    compiled_layer("h100", "bfloat16", int(width), int(hidden), activation, use_bias == "True", 24576, None, "mosaic")
