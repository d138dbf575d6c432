import random
from pathlib import Path

import pytest

from nerfkit.config.files import EASYSHIP_FOLDER, find_config, shipped_configs
from nerfkit.config.options import ConfigError
from nerfkit.models.registry import OPTIONS, new_settings
from nerfkit.runs.config_file import config_text, read_config
from nerfkit.runs.resolve import resolve

CLEAN = "expname = café 1\ndatadir = scene\nN_rand = 1024\nwhite_bkgd = True\nraw_noise_std = 1.0\n"
VALUES = {"expname": "café 1", "datadir": "scene", "N_rand": 1024, "white_bkgd": True, "raw_noise_std": 1.0}


def written(content):
    Path("c.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    return Path("c.txt")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        "# réglages\n".encode("cp1252") + CLEAN.encode(),
        CLEAN.replace("\n", "  # why\n\n# more\n"),
        CLEAN.replace("1024", "1024#rays").replace(" = ", "="),
        CLEAN.replace("True", "true").replace("1.0", "1e0").replace("1024", "1.024e3"),
        CLEAN.replace("café 1", '"café 1"').replace("1024", "'1024'").replace(" = True", ""),
        "N_rand = 1\nconfig = configs/gone.txt\nft_path = None\nrandom_seed = None\n" + CLEAN,
    ],
)
def test_every_spelling_reads_as_the_clean_file(content):
    assert read_config(written(content)) == VALUES


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("N_rnad = 5", "Did you mean N_rand?"),
        ("n_samples = 5", "Did you mean N_samples?"),
        ("N_imp = 5", "unknown key 'N_imp'"),
        ("N_rand = many", "N_rand must be a whole number"),
        ("N_rand = 1.5", "whole number"),
        ("N_rand = 0", "above 0"),
        ("N_rand = [1, 2]", "not a list"),
        ("lrate = nan", "a number"),
        ("half_res = maybe", "True or False"),
        ("camera_axes = RRB", "one letter from each"),
        ("fov_x = 361", "between 0 and 180"),
        ("expname =", "one line of text"),
        ("= 3", "key = value"),
    ],
)
def test_errors_name_the_file_the_line_and_the_cause(line, message):
    with pytest.raises(ConfigError, match=r"c\.txt, line 2") as error:
        read_config(written(f"# first\n{line}\n"))
    assert message in str(error.value)


def test_damaged_files_raise_nothing_but_config_errors():
    generator, outcomes = random.Random(0), set()
    for _ in range(500):
        data = bytearray(CLEAN.encode())
        for _ in range(generator.randint(1, 3)):
            data[generator.randrange(len(data))] = generator.choice(b"\0\n\xff=#[]'\" e9-.:;")
        try:
            new_settings(read_config(written(bytes(data))))
            outcomes.add("read")
        except ConfigError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_saved_settings_read_back_unchanged():
    generator, parts = random.Random(0), [*"[]\"'#;=:, \n\\a船\udce9", "None", "007", '["x"]']
    for _ in range(100):
        name = "".join(generator.choices(parts, k=generator.randint(1, 5)))
        settings = new_settings(
            {"expname": name, "datadir": f"/{name}", "lrate": 1 / 3, "near": 0.0, "half_res": True}
        )
        assert new_settings(read_config(written(config_text(settings)))) == settings


def test_a_name_in_brackets_is_a_name():
    assert read_config(written("expname = [v2]\nbasedir = [1, 2] # old")) == {
        "expname": "[v2]",
        "basedir": "[1, 2]",
    }


def test_every_key_of_the_peers_is_known():
    keys = """expname basedir datadir dataset_type netdepth netwidth netdepth_fine netwidth_fine multires
    multires_views i_embed use_viewdirs N_rand N_samples N_importance perturb raw_noise_std lindisp lrate
    lrate_decay N_iters chunk netchunk no_batching precrop_iters precrop_frac no_reload ft_path white_bkgd
    half_res testskip factor llffhold no_ndc spherify shape render_only render_test render_factor i_print i_img
    i_weights i_testset i_video near far blender_factor faketestskip i_tottest do_intrinsic
    do_pose_normalization target_radius valid_ratio embed_depth"""
    assert set(keys.split()) <= set(OPTIONS)
    assert read_config(written("random_seed = 7")) == {"seed": 7}


def test_flags_beat_the_file_and_the_file_takes_the_peers_defaults(tmp_path):
    settings = resolve(str(written(CLEAN + "fov_x = 30")), {"N_rand": 8, "fov_x": None})
    assert (settings.train.N_rand, settings.data.fov_x) == (8, None)
    assert (settings.sampling.N_importance, settings.values()["use_viewdirs"], settings.run.i_img) == (
        0,
        False,
        500,
    )
    assert settings.data.datadir == str(tmp_path / "scene")


def test_the_classic_model_without_a_config_is_the_papers_full_one():
    settings = resolve(None, {"datadir": "~/lego/", "model": "nerf"})
    assert (settings.sampling.N_importance, settings.values()["use_viewdirs"], settings.data.white_bkgd) == (
        128,
        True,
        True,
    )
    assert (settings.run.expname, settings.data.datadir) == ("lego-nerf", str(Path.home() / "lego"))


@pytest.mark.parametrize("name", ["easyship", "easyship.txt", "configs/easyship.txt", "configs/Easyship.txt"])
def test_a_shipped_config_is_found_from_anywhere(name):
    assert find_config(name) == shipped_configs()["easyship"]


def test_a_missing_config_is_not_replaced_by_a_shipped_one():
    with pytest.raises(ConfigError, match="no such config"):
        find_config("mine/easyship.txt")


def test_the_easyship_config_holds_the_reference_values(caplog):
    EASYSHIP_FOLDER.mkdir(parents=True)
    values = resolve("easyship", {}).values()
    expected = {
        "lrate_decay": 500,
        "N_samples": 64,
        "N_importance": 128,
        "N_rand": 1024,
        "precrop_iters": 500,
    }
    expected |= {"precrop_frac": 0.5, "testskip": 1, "chunk": 8192, "netchunk": 65536, "N_iters": 51000}
    expected |= {
        "i_img": 50000,
        "fov_x": None,
        "expname": "Easyship",
        "datadir": str(EASYSHIP_FOLDER.absolute()),
    }
    expected |= dict.fromkeys(["no_batching", "use_viewdirs", "white_bkgd", "half_res"], True)
    assert {key: values[key] for key in expected} == expected
    assert not caplog.text


def test_only_the_shipped_config_falls_back_to_the_built_in_ship(caplog):
    settings = resolve("easyship", {})
    assert (settings.data.datadir, settings.run.expname) == ("builtin:ship", "builtin-ship")
    assert "nerfkit data get easyship" in caplog.text

    assert resolve("easyship", {"datadir": str(EASYSHIP_FOLDER)}).data.datadir.endswith("Easyship")
    assert resolve(str(written(f"datadir = {EASYSHIP_FOLDER}")), {}).data.datadir.endswith("Easyship")
