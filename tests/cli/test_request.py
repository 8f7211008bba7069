import pytest

from lite_ext.cli.request import Request

TEXT = ',id,a,b,c,"d,e",p,t,y\n0,7,1,2,3,4,0.5,0,1\n1,8,2,3,4,5,0.5,1,2\n'


@pytest.fixture
def read_request(tmp_path):
    def read_request(text=TEXT, **options):
        (tmp_path / "data.csv").write_text(text)
        request = Request(
            data=tmp_path / "data.csv", outcome=["y"], treatment="t", out=tmp_path, **options
        )
        return request.read(request.open(request.data))

    return read_request


@pytest.mark.parametrize(
    ("options", "covariates"),
    [
        ({"covariates": ["a, B"]}, ["a", "b"]),
        ({"covariates": ["a..c,id", "d,e", "a"]}, ["a", "b", "c", "id", "d,e"]),
        ({"all_but": ["id,b..c"]}, ["a", "d,e", "p"]),
        ({"all_but": ["y"], "propensity": ["p"]}, ["id", "a", "b", "c", "d,e"]),
    ],
)
def test_request_selects_covariates(read_request, options, covariates):
    assert read_request(**options)["covariates"] == covariates


@pytest.mark.parametrize(
    "options", [{}, {"covariates": [""]}, {"covariates": ["a"], "all_but": ["b"]}]
)
def test_request_requires_exactly_one_covariate_option(read_request, options):
    with pytest.raises(ValueError, match="choose the covariates"):
        read_request(**options)


def test_request_rejects_unknown_excluded_column(read_request):
    with pytest.raises(ValueError, match="no column 'idd'; did you mean 'id'"):
        read_request(all_but=["idd"])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["1/4"], 0.25),
        (["p"], "p"),
        (["a=0.1,b c=p"], {"a": 0.1, "b c": "p"}),
        (["mail, twice=0.1", "dose=5=0.2"], {"mail, twice": 0.1, "dose=5": 0.2}),
    ],
)
def test_request_parses_per_arm_values(read_request, arguments, expected):
    assert read_request(covariates=["a"], propensity=arguments)["propensity"] == expected


def test_request_rejects_decimal_comma_in_cost(read_request):
    with pytest.raises(ValueError, match="--cost takes one value"):
        read_request(covariates=["a"], cost=["a=0,5"])


def test_request_reads_categorical_column_as_text(read_request):
    assert read_request(covariates=["a"], categorical=["a"])["table"].a.tolist() == ["1", "2"]


def test_request_treats_na_treatment_as_missing(read_request):
    with pytest.raises(ValueError, match="treatment 't' is missing in 1 of 3 rows"):
        read_request("a,t,y\n1,mail,1\n2,NA,1\n3,None,2\n", covariates=["a"])


def test_request_reads_trial_with_column_types_of_history(read_request, tmp_path):
    (tmp_path / "past.csv").write_text("zip,s,y\n02134,1,2\n10001,2,3\n")
    options = {"history": tmp_path / "past.csv", "secondary": ["s"], "all_but": ["y"]}
    arguments = read_request("zip,s,t,attended\n10001,1,0,0\n10001,2,1,1\n", **options)
    assert arguments["covariates"] == ["zip"]
    assert arguments["table"].zip.tolist() == ["10001"] * 2


def test_request_keeps_percentage_arm_labels_as_text(read_request):
    table = read_request("a,t,y\n1,None,1\n2,10%,2\n3,20%,3\n", covariates=["a"])["table"]
    assert table.t.tolist() == ["None", "10%", "20%"]


@pytest.mark.parametrize("marker", ["N/A", "null", "?"])
def test_request_treats_missing_marker_as_arm_only_if_control(read_request, marker):
    text = f"a,t,y\n1,call,1\n2,{marker},2\n3,mail,3\n"
    with pytest.raises(ValueError, match="'t' is missing in 1 of 3"):
        read_request(text, covariates=["a"])
    assert len(read_request(text, covariates=["a"], control=marker)["table"]) == 3
