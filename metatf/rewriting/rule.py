"""To be deleted once `verification/rule_check/cases.py` reads `rule.searcher.outline`."""


def left_side(searcher):  # noqa: ANN
    return searcher.outline[0] if searcher.is_local else None
