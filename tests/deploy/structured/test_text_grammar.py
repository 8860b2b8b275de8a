import pytest

from eyrie.cluster.errors import RequestError
from eyrie.deploy.structured.lark import Lark
from eyrie.deploy.structured.text_grammar import TextGrammar


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ("start: missing", r"at 1\(8\): unknown name"),
        ('start: "a"\n}\nother: %lark {start: "b"', r"2\(1\): expecting rule"),
        ("start: start", "no text matches it$"),
        ("start: <image>", 'unknown special token: "<image>"$'),
        ("root ::= missing", "Rule 'missing' not found"),
    ],
)
def test_a_fault_is_told_in_terms_of_the_caller_s_grammar(grammar, reason):
    with pytest.raises(RequestError, match=reason):
        TextGrammar("grammar", [grammar]).write(Lark({}))
