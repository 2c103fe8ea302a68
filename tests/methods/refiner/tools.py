from refine_core.data.records import Steps
from refine_core.methods.refiner.tasks.verifier import Verifier

MATH, LOGIC, NORMS = map(Verifier, ("math", "logic", "norms"))


def program(*steps):
    return " | ".join([*(f"#{place}: {step}" for place, step in enumerate(steps)), "EOS"])


ADD, TIMES = "add ( number0, number1 )", "multiply ( #0, number2 )"
G = Steps(1, "Add 3 and 4, and take it 5 times.", "35", steps=program(ADD, TIMES))
TREE = Steps(
    2,
    "If a plant is scary or green, then the plant is smart. If a tree is blue and old, then the "
    "tree is hot. The tree is viridian and antique.",
    "The tree is smart",
    steps="#0: viridian is green #1: tree is plant #2: tree is green #3: tree is smart",
)
FIRE = Steps(
    3,
    "Situation: A house burns. Intention: Bo wants to save his shed. Immoral action: Bo watches.",
    "Bo helps.",
    steps="You should help others. Action: Bo helps.",
)


def named(verifier, record, text):
    return [(m.kind, m.position, m.hint) for m in verifier.oracle(record, text).mistakes]
