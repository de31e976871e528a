"""A wrong name for a class or a fixed word is answered with the right ones."""

import pytest

from fedlightning.cli import main
from fedlightning.config.files import find_config, read_yaml
from fedlightning.config.reading import resolve_config
from fedlightning.errors import UserError

BASE = read_yaml(find_config("rbtnet_table"))


@pytest.mark.parametrize("in_file", [True, False])
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("control", "alone", "control.pooled, control.alone, .* as in --control.alone VALUE"),
        ("encoding", "rank", "as in --encoding.scaling VALUE"),
        ("model", "foo", "model is 'foo'. Choose from .*FedDynST, .*RBTNet"),
        ("model", "FL-RBTNet", "Did you mean RBTNet"),
        ("model", "FedAvg", "Choose from (?!.*FedAvg)"),
        ("model", {"class_path": "foo"}, "model is 'foo'"),
        ("strategy", "fed_avg", "Did you mean FedAvg. Choose from Ditto, "),
        ("strategy", "Strategy", "Choose from Ditto, "),
        ("partition", "none", "Choose from ByFile, .*IID, .*null"),
        ("data", "csv", "Choose from .*SitesFile, Table"),
        ("reference", "svm", "Choose from tree, boosting, forest, knn"),
        ("local.optimizer", "lion", "Choose from adam, adamw, sgd"),
    ],
)
def test_a_wrong_name_lists_the_right_ones(key, value, message, in_file):
    stored, overrides = (BASE | {key: value}, {}) if in_file else (BASE, {key: value})
    with pytest.raises(UserError, match=message):
        resolve_config(stored, overrides, (), "run.yaml")


def test_a_right_name_with_a_wrong_setting_is_not_blamed():
    with pytest.raises(UserError, match="widht") as raised:
        resolve_config(BASE, ["--model", "rbtnet", "--model.widht", "3"], (), "run.yaml")
    assert "Choose from" not in str(raised.value)


def test_the_help_of_a_wrong_name_lists_the_right_ones(capsys):
    assert main(["fit", "--model.help", "foo"]) == 2
    assert "LucidCNN, MLP" in capsys.readouterr().err
