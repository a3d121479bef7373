import pytest

from ferrule import LLM
from ferrule.core.errors import InvalidRequestError
from tests.support.checkpoints import save_tiny_model


@pytest.mark.parametrize("head", ["", "ForSequenceClassification"])
def test_a_long_query_is_not_copied_for_thousands_of_documents(tmp_path, head):
    model = save_tiny_model(tmp_path, "bert", head=head, num_labels=1, max_position_embeddings=2048)
    (model / "chat_template.jinja").unlink()
    with LLM(model, device="cpu") as llm:
        with pytest.raises(InvalidRequestError, match="over the limit of 2097152"):
            llm.score("q" * 1500, ["a"] * 2048)
        assert len(llm.score("q" * 1500, ["a"])) == 1
