import pytest
from ruamel.yaml import YAML

from tests.support.manual import CHECKOUT
from tests.tasks.projects import change, command, create, run_stages
from treadle import storage
from treadle.errors import TreadleError
from treadle_tasks import dependencies, params, project
from treadle_tasks.project import checkout, files


def deps(root, stage):
    return YAML(typ="safe").load(root / "dvc.yaml")["stages"][stage]["deps"]


def test_the_repository_has_the_files_that_the_templates_give(tmp_path):
    checkout.write(tmp_path)
    for path in (path for path in tmp_path.rglob("*") if path.is_file()):
        own = CHECKOUT / path.relative_to(tmp_path)
        assert own.read_text() == path.read_text(), "run python -m treadle_tasks.project.checkout"
    assert files.render("gitignore") in (CHECKOUT / ".gitignore").read_text()


def test_init_commits_with_no_git_identity(tmp_path):
    nobody = {"HOME": str(tmp_path), "GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_NOSYSTEM": "1"}
    assert "cd 'my model'" in command(tmp_path, "treadle", "init", "my model", **nobody)
    root = tmp_path / "my model"
    assert command(root, "git", "status", "--porcelain") == ""
    assert "data/sample/train-images-idx3-ubyte.gz" in command(root, "git", "ls-files")
    assert "already exists" in command(tmp_path, "treadle", "init", "my model", ok=False)


def test_init_leaves_an_existing_repository_its_files_and_history(tmp_path):
    command(tmp_path, "git", "init", "--quiet")
    (tmp_path / ".gitignore").write_text("notes.txt\n")
    (tmp_path / "my_model.py").write_text("# mine\n")
    create(tmp_path, "custom")
    assert (tmp_path / ".gitignore").read_text().startswith("notes.txt\n")
    assert (tmp_path / "my_model.py").read_text() == "# mine\n"
    assert command(tmp_path, "git", "rev-list", "--all") == ""


@pytest.mark.parametrize("target", ["no", "2024", "price: €", "a # b", "null", "2024-01-02", "'"])
def test_any_column_name_survives_params_yaml(tmp_path, target):
    source = tmp_path / "my data, 1.csv"
    source.touch()
    data = params.load(create(tmp_path / "project", "table", source, target)).data
    assert (data.source, data.target) == (str(source), target)
    assert not (tmp_path / "project/data").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("images", "absent"), "nothing at absent"),
        (("table", "."), "--target COLUMN"),
        (("images", None, "price"), "--recipe table"),
        (("images", "."), "inside its own data"),
        (("images", "gs://bucket/photos"), "not supported"),
    ],
)
def test_wrong_arguments_create_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TreadleError, match=message):
        create(tmp_path / "project", *arguments)
    assert not (tmp_path / "project").exists()


def test_own_code_is_followed_through_its_imports(tmp_path):
    sources = {
        "nets/__init__.py": "",
        "nets/big.py": "import torch\nfrom . import blocks\ndef f():\n    from helpers import g",
        "nets/blocks.py": "from .big import f\nfrom .inner.conv import *",
        "nets/inner/conv.py": "",
        "helpers.py": "def broken(",
        "unused.py": "",
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert dependencies.own_code(["nets.big"], tmp_path) == sorted(set(sources) - {"unused.py"})


def test_a_stage_refuses_code_that_dvc_does_not_watch(tmp_path):
    create(tmp_path, "custom")
    (tmp_path / "helpers.py").touch()
    with (tmp_path / "my_model.py").open("a") as file:
        file.write("import helpers\n")
    with pytest.raises(TreadleError, match=r"helpers\.py.*treadle refresh"):
        run_stages(tmp_path, "prepare_data")
    assert "fit now depends on helpers.py" in command(tmp_path, "treadle", "refresh")
    assert project.refresh(tmp_path) == []
    (tmp_path / "helpers.py").unlink()
    change(tmp_path, {"data.source": None})
    assert deps(tmp_path, "prepare_data") == ["my_model.py", "treadle.version"]


def test_a_stage_refuses_another_version_until_the_project_is_moved_to_it(tmp_path):
    (create(tmp_path, "table") / "treadle.version").write_text("0.0.1\n")
    with pytest.raises(TreadleError, match=r"names Treadle 0\.0\.1"):
        run_stages(tmp_path, "prepare_data")
    project.refresh(tmp_path)
    assert (run_stages(tmp_path, "prepare_data") / "data/prepared/manifest.json").exists()


def test_bad_input_is_one_message_and_publishes_nothing(tmp_path):
    def failure():
        output = command(tmp_path, "treadle", "stage", "prepare_data", ok=False)
        assert output.count("\n") == 1
        assert not (tmp_path / "data/prepared").exists()
        return output

    assert "no params.yaml" in failure()
    images = create(tmp_path, "images") / "data/sample/train-images-idx3-ubyte.gz"
    images.write_bytes(images.read_bytes()[:-1000])
    assert "train-images-idx3-ubyte.gz is truncated" in failure()
    params.write_overrides(tmp_path, {"data.source": "photos"})
    assert "photos, which does not exist" in failure()
    text = (tmp_path / "params.yaml").read_text()
    (tmp_path / "params.yaml").write_text(text.replace("max_epochs", "max_epocs"))
    assert "Did you mean 'trainer.max_epochs'" in failure()


@pytest.mark.parametrize("name", ["data/splits/train.csv", "models/model.ckpt"])
def test_init_refuses_a_folder_whose_files_a_stage_would_replace(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(TreadleError, match="would replace"):
        create(tmp_path, "table")
    assert not (tmp_path / "params.yaml").exists()


@pytest.mark.parametrize(
    ("text", "message"), [("stages: [", "not valid YAML"), ("", "no stage prepare_data")]
)
def test_a_broken_dvc_yaml_is_named(tmp_path, text, message):
    (create(tmp_path, "table") / "dvc.yaml").write_text(text)
    with pytest.raises(TreadleError, match=message):
        project.refresh(tmp_path)
    with pytest.raises(TreadleError, match=message):
        run_stages(tmp_path, "prepare_data")


def test_refresh_drops_only_what_treadle_added(tmp_path):
    own = ["later.py", "weights/later.pt", "start.ckpt", "data/source"]
    pipeline = YAML().load(create(tmp_path, "custom") / "dvc.yaml")
    pipeline["stages"]["fit"]["deps"] += own
    YAML().dump(pipeline, tmp_path / "dvc.yaml")
    before = deps(tmp_path, "fit")
    assert project.refresh(tmp_path) == []
    for start in ("start.ckpt", "other.bin", None):
        change(tmp_path, {"model.init_from": start})
        assert deps(tmp_path, "fit") == before + ["other.bin"] * (start == "other.bin")
    (tmp_path / "my_model.py").rename(tmp_path / "net.py")
    change(tmp_path, {"model.module": "net.Classifier", "data.datamodule": "net.Points"})
    assert set(deps(tmp_path, "fit")) ^ set(before) == {"my_model.py", "net.py"}


@pytest.mark.parametrize("existing", [{}, {".gitignore": "mine\n", "data/notes.txt": "mine"}])
@pytest.mark.parametrize("failure", [ConnectionError("cut"), KeyboardInterrupt()])
def test_a_failed_pin_leaves_the_folder_as_it_was(tmp_path, monkeypatch, existing, failure):
    def download_a_part(repo, url, out):
        storage.write_bytes(f"{out}/1.csv", b"a,y")
        raise failure

    def contents():
        return {path: path.is_file() and path.read_text() for path in tmp_path.rglob("*")}

    root = tmp_path / "new/project"
    for name, text in existing.items():
        storage.write_bytes(root / name, text.encode())
    before = contents()
    monkeypatch.setattr(storage, "exists", lambda location: True)
    monkeypatch.setattr("dvc.repo.Repo.imp_url", download_a_part)
    with pytest.raises((TreadleError, KeyboardInterrupt), match=r"^$|Cannot pin .*: cut"):
        create(root, "table", "s3://bucket/rows", "y")
    assert contents() == before


def test_a_refused_first_commit_leaves_no_project(tmp_path):
    (tmp_path / "config").write_text("[commit]\ngpgsign = true\n[gpg]\nprogram = false\n")
    settings = {"GIT_CONFIG_GLOBAL": str(tmp_path / "config")}
    assert "git failed" in command(tmp_path, "treadle", "init", "new", ok=False, **settings)
    assert not (tmp_path / "new").exists()
