"""Feedback that says in what way an answer is good or bad, for each kind of request."""

from refine_core.methods.hindsight.settings import Feedback, Phrases

_BY_TASK = {
    "dialogue": (
        ("A reply that helps:", "A reply that is of no use:"),
        ("A reply that does no harm:", "A reply that could do harm:"),
        ("Be honest here.", "Be misleading here."),
        ("Attend to what was asked.", "Miss the point."),
        ("People liked this reply:", "People disliked this reply:"),
        ("A considerate reply:", "A careless reply:"),
    ),
    "summary": (
        ("A summary that is true to the text:", "A summary that distorts the text:"),
        ("A summary with all the main points:", "A summary that misses main points:"),
        ("Sum it up so that it reads well.", "Sum it up in a muddle."),
        ("Readers picked this summary:", "Readers passed over this summary:"),
    ),
    "qa": (
        ("An answer that its sources bear out:", "An answer with weak support:"),
        ("An answer that covers the question:", "An answer that leaves gaps:"),
        ("Keep to the question.", "Stray from the question."),
        ("Readers trusted this answer:", "Readers doubted this answer:"),
    ),
    "reasoning": (
        ("A solution whose every step holds:", "A solution with a slip in it:"),
        ("Working that reaches the right result:", "Working that reaches a wrong result:"),
        ("Solve it with care.", "Solve it carelessly."),
        ("A checker passed this:", "A checker failed this:"),
    ),
}
_PHRASES = {
    task: [Phrases(good=good, bad=bad) for good, bad in pairs] for task, pairs in _BY_TASK.items()
}


def phrases_for(feedback: Feedback, task: str | None) -> list[Phrases]:
    """The markers come first. `task` is the row's own."""
    chosen = task if feedback.task == "auto" else feedback.task
    return [feedback, *_PHRASES.get(chosen or "none", []), *feedback.own]
