"""The configuration file and the options. Nothing here opens a connection."""

import argparse

import pytest

from runtime import SegmentationError
from runtime.cli import main, serve
from runtime.model.file import Model
from runtime.service.settings.config import load_config
from runtime.service.work.worker import Worker
from tests.archives import save_threshold_model


@pytest.fixture
def load(tmp_path):
    def load_text(text, *words, encoding="utf-8"):
        (tmp_path / "slabseg.toml").write_bytes(text.encode(encoding))
        parser = argparse.ArgumentParser()
        serve.add_command(parser.add_subparsers())
        return load_config(tmp_path / "slabseg.toml", serve._options(parser.parse_args(["serve", *words])))

    return load_text


def test_the_defaults_serve_the_shipped_models_on_loopback_and_send_nowhere():
    config = load_config(None, {})
    assert (config.dicom.ae_title, str(config.dicom.listen)) == ("SLABSEG", "127.0.0.1:11112")
    assert str(config.http.listen) == "127.0.0.1:8104"
    assert (config.models, config.destinations) == (tuple(Model.shipped()), ())


def test_options_override_the_file_and_leave_the_rest_of_it(load):
    text = 'settle_seconds = 9\nprecision = "fp32"\n[dicom]\nae_title = "AI"\nlisten = "127.0.0.1:1"'
    config = load(text, "--settle", "2", "--dicom", "[::1]:7", "--model", "liver", "spine", "--model", "brain")
    assert (config.settle_seconds, config.precision, config.models) == (2, "fp32", ("liver", "spine", "brain"))
    assert (config.dicom.ae_title, config.dicom.listen.host) == ("AI", "::1")


def test_paths_count_from_the_file_as_notepad_saves_it(load, tmp_path):
    config = load('spool = "here"\r\nmodels = ["liver", "é.slabseg"]\r\n', encoding="utf-8-sig")
    assert (config.spool, config.models) == (tmp_path / "here", ("liver", str(tmp_path / "é.slabseg")))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[http]\nlisten = "0.0.0.0:80"', "http: 0.0.0.0 is not loopback.*TLS"),
        ('[http]\nlisten = "[::]:80"', "is not loopback"),
        ('[http]\nlisten = "localhost.example:80"', "is not loopback"),
        ('[dicom]\nlisten = "0.0.0.0:104"\ncallers = ["CT@192.0.2.7"]', "dicom: .*TLS"),
        ('[dicom]\nlisten = "0.0.0.0:104"\nallow_unencrypted = true', "list who may call"),
        ('[dicom]\nlisten = "0.0.0.0:104"\ncertificate = "a.pem"', "list who may call"),
        ('[dicom]\ncallers = ["CT"]', "a caller is AET@IP"),
        ('[dicom]\nae_title = "LONGER_THAN_SIXTEEN"', "1 to 16"),
        ('[dicom]\nlisten = "11112"', "HOST:PORT"),
        ('[http]\nkey = "a.key"', "need a certificate"),
        ('[[destination]]\ndicom = "PACS@192.0.2.7:104"', "destination 1: .*tls = true"),
        ('[[destination]]\ndicomweb = "http://pacs.example/web"', "use https"),
        ('[[destination]]\ndicomweb = "https://me:secret@pacs.example"', "no login"),
        ('[[destination]]\ndicom = "PACS@127.0.0.1:104"\nca = "a.pem"', "need tls = true"),
        ('[[destination]]\ndicom = "ME@127.0.0.1:11112"', "own address"),
        ('[[destination]]\ndicom = "A@127.0.0.1:1"\n' * 2, "given twice"),
        ("[[destination]]", "give either"),
        ('[destination]\ndicom = "A@127.0.0.1:1"', "double brackets"),
        ('[[rule]]\nmodel = "liver"\ndescription = "venous"', "rule 1.description is not a setting"),
        ('spool = ""', "spool: it needs a name"),
        ("settle_seconds = nan", "settle_seconds"),
        ("settle_seconds = ", "is not TOML.*line 1|is not TOML.*end of document"),
    ],
)
def test_an_unsafe_or_mistaken_file_is_refused_with_its_cause(load, text, cause):
    with pytest.raises(SegmentationError, match=cause) as refusal:
        load(text)
    assert "secret" not in str(refusal.value)


def test_the_waiver_covers_only_the_addresses_beside_it(load):
    words = "--dicom", "0.0.0.0:104", "--caller", "CT@192.0.2.0/24", "--send-to", "PACS@192.0.2.7:104"
    assert load("", *words, "--allow-unencrypted").destinations[0].name == "PACS@192.0.2.7:104"
    with pytest.raises(SegmentationError, match=r"http: .*TLS"):
        load('[http]\nlisten = "0.0.0.0:80"', *words, "--allow-unencrypted")


def test_a_refusal_is_one_line_and_touches_nothing(tmp_path, capsys):
    assert main(["serve", "--spool", str(tmp_path / "spool"), "--send-to", "PACS"]) == 1
    assert capsys.readouterr().err.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_rules_and_models_must_agree(load, model, tmp_path):
    with pytest.raises(SegmentationError, match="names the model 'liver', but the models are bright"):
        Worker(load('[[rule]]\nmodel = "liver"', "--model", str(model)))
    with pytest.raises(SegmentationError, match="two of the models are named bright"):
        Worker(load("", "--model", str(model), str(save_threshold_model(tmp_path / "other.slabseg", 0.7))))
