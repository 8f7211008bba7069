import shutil
import zipfile

import numpy as np
import pooch
import pytest

from lite_ext.datasets import load_ihdp, load_news, read_ihdp


def test_read_ihdp_agrees_across_formats(data_directory):
    directory = data_directory / "ihdp"
    published = read_ihdp(directory / "ihdp_npci_1-100.test.npz", 7)
    train, test = load_ihdp(7)
    assert len(train.y) == 672
    np.testing.assert_allclose(np.sort(test.effect), np.sort(published.effect), atol=1e-4)
    from_csv, first = (
        read_ihdp(directory / "ihdp_npci_1.csv"),
        read_ihdp(directory / "ihdp_1000.npz"),
    )
    np.testing.assert_allclose(from_csv.X, first.X, atol=1e-6)
    np.testing.assert_allclose(from_csv.effect, first.effect, atol=1e-4)
    with pytest.raises(ValueError, match="1 to 1000, not 0"):
        load_ihdp(0)


def test_load_ihdp_rejects_wrong_checksum(monkeypatch, tmp_path):
    def fake_download(url, path, *_):
        shutil.copy(__file__, path)

    monkeypatch.delenv("LITE_EXT_DATA", raising=False)
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path)
    monkeypatch.setattr(pooch.core, "choose_downloader", lambda *_, **__: fake_download)
    with pytest.raises(ValueError, match="SHA256"):
        load_ihdp()


@pytest.mark.parametrize("zipped", [True, False])
def test_load_news_reads_zip_or_directory(tmp_path, zipped):
    name, path = "csv/topic_doc_mean_n5000_k3477_seed_2.csv", tmp_path / "NEWS_csv.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}.x", "10,7,0\n" + "".join(f"{i},7,{i}\n" for i in range(1, 11)))
        archive.writestr(f"{name}.y", "".join(f"{i % 2},{i},0,1,{1 + i}\n" for i in range(1, 11)))
        archive.extractall(tmp_path)
    train, test = load_news(path if zipped else tmp_path, 2)
    assert (train.X.shape, test.X.shape) == ((9, 7), (1, 7))
    assert train.X.toarray()[:, 6].tolist() == train.y.tolist() == train.effect.tolist()
