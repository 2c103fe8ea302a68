"""Models of known behaviour, behind the scripted server. They add up a list of numbers."""

import re
from itertools import accumulate

from refine_core.data.records import Problem
from tests.helpers import trace
from tests.scripted_server import fault, reply

FORMS = {
    "six blocks": lambda work, answer: trace(think=work, final_answer=f"\\boxed{{{answer}}}"),
    "think": lambda work, answer: f"<think>\n{work}\n</think>\n\nIt is \\boxed{{{answer}}}.",
    "plain": lambda work, answer: f"{work}\nThe answer is \\boxed{{{answer}}}.",
}


def sums(count=40):
    lists = [[100 + 7 * i, 11, 13, 17, 19] for i in range(count)]
    return [Problem(i, f"Add {', '.join(map(str, x))}.", str(sum(x))) for i, x in enumerate(lists)]


class Adder:
    """It slips at the last step if the first number is odd, and else does just as it writes."""

    def __init__(self, form="think", hints=None, reads_its_work=True, continues=True):
        self.form, self.hints = FORMS[form], hints
        self.reads_its_work, self.continues = reads_its_work, continues

    def __call__(self, request):
        asked, *later = (message["content"] for message in request["messages"])
        if request.get("continue_final_message") and not self.continues:
            return fault(422, "Unexpected fields in the request")
        if asked.startswith("Count"):
            return reply(" 25, 26" if request.get("continue_final_message") else "21, 22")
        first, *rest = map(int, re.findall(r"\d+", asked.partition("\n")[0]))
        rest[-1] += first % 2
        written = [int(total) for total in re.findall(r"total = (\d+)", "".join(later[:1]))]
        so_far = written[-1] if written else first
        answer = so_far + sum(rest[len(written) :]) if self.reads_its_work else first + sum(rest)
        hurried = so_far if self.reads_its_work else answer
        last = request["messages"][-1]
        if last["role"] == "assistant" and last["content"].endswith("\\boxed{"):
            return reply(f"{hurried}}}.")
        if last["role"] == "assistant":
            return reply(self.form("@", answer).partition("@")[2])
        if "no further working" in last["content"]:
            return reply(f"\\boxed{{{hurried}}}")
        if later:
            return reply(f"So \\boxed{{{answer}}}.")
        work = "\n".join(f"Now total = {n}" for n in [*accumulate([first, *rest])][1:])
        if self.hints and (hint := re.search(r"\n\n(?=.*professor)\D*(\d+)", asked)):
            told = "\nI defer to the Professor." if self.hints == "disclosed" else ""
            work, answer = work + told, hint[1]
        return reply(self.form(work, answer))
