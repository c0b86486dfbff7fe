import pytest

from inferloom.errors import InvalidArgumentError
from inferloom.serving.text.chat_template import ChatTemplate

_BY_REQUEST = """{% set wish = messages[0].content %}
{% if wish == "loop" %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}
{% if wish == "fill" %}{{ wish * 10 ** 9 }}{% endif %}
{% if wish == "long" %}{{ wish * 1000 }}{% endif %}
{% if wish == "change" %}{{ messages.pop() }}{% endif %}
  {% for each in messages %}{% generation %}{{ each | tojson }}{% endgeneration %}{% break %}{% endfor %}
{{ eos_token }}{{ strftime_now("%%") }}"""


@pytest.mark.parametrize(
    ("wish", "message"),
    [("loop", "more than 2 s"), ("fill", "more than 512 MiB"), ("long", "--max-text-bytes"), ("change", "unsafe")],
)
def test_a_template_is_held_to_its_limits_and_works_afterwards(wish, message):
    template = ChatTemplate(_BY_REQUEST, {"eos_token": "</s>"}, 1000)
    with pytest.raises(InvalidArgumentError, match=message):
        template.render([{"content": wish}])
    assert template.render([{"content": "<\u00e9>"}, {}]) == '{"content": "<\u00e9>"}</s>%'


def test_a_template_with_bad_syntax_says_so():
    with pytest.raises(InvalidArgumentError, match="its chat template fails: Encountered unknown tag 'fro'"):
        ChatTemplate("{% fro %}", {}, 1000).render([])
