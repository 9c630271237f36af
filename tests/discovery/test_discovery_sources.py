"""How a source is spelled, and which replicas a set of EndpointSlices stands for."""

import pytest
from kvgate._discovery import Found, check_source
from kvgate._discovery.k8s import slices
from kvgate._discovery.source import Source, Unavailable

from tests.discovery.mock_apiserver import endpoint, endpoint_slice

A, B = "10.0.0.1", "10.0.0.2"


@pytest.mark.parametrize(
    ("given", "usual"),
    [
        (" K8S://llm/Engine/ ", "k8s://llm/engine"),
        ("k8s://llm/engine:08000", "k8s://llm/engine:8000"),
        ("k8s+https://llm/engine:api-1", "k8s+https://llm/engine:api-1"),
        ("dns://tasks.llm_engine:8000", "dns://tasks.llm_engine:8000"),
        ("dns+https://engines.internal.:443", "dns+https://engines.internal.:443"),
    ],
)
def test_a_source_has_one_spelling(given, usual):
    assert check_source(given) == usual


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("http://engine:8000", "k8s://NAMESPACE/SERVICE.* or dns://"),
        ("engine", "k8s://NAMESPACE/SERVICE.* or dns://"),
        ("k8s://engine", "expected k8s://NAMESPACE/SERVICE"),
        ("k8s://llm/engine,app=other", "expected k8s://NAMESPACE/SERVICE"),
        ("k8s://llm/engine:0", "from 1 to 65535"),
        ("dns://engine:65536", "from 1 to 65535"),
        ("dns://engine", "expected dns://NAME:PORT"),
        ("dns://engine:http", "expected dns://NAME:PORT"),
        ("dns://a..b:80", "expected dns://NAME:PORT"),
        ("dns://user:password@engine:80", "expected dns://NAME:PORT$"),
    ],
)
def test_the_error_for_a_bad_source_shows_the_right_form(given, cause):
    with pytest.raises(ValueError, match=cause):
        check_source(given)


def replicas(*items, source="k8s://llm/engine"):
    known = slices.Slices(Source.parse(source))
    for item in items:
        known.put(item)
    return known.replicas()


@pytest.mark.parametrize(
    ("copies", "draining"),
    [
        pytest.param([endpoint(A, ready=True)], False, id="ready"),
        pytest.param([endpoint(A)], False, id="unset-means-ready"),
        pytest.param([endpoint(A, ready=False)], True, id="not-ready"),
        pytest.param([endpoint(A, ready=True, terminating=True)], True, id="published-while-terminating"),
        pytest.param([endpoint(A, ready=False), endpoint(A)], False, id="ready-in-one-slice"),
        pytest.param([endpoint(A), endpoint(A, terminating=True)], True, id="terminating-in-one-slice"),
        pytest.param([endpoint(A, "new"), endpoint(A, "old", terminating=True)], False, id="address-reused"),
    ],
)
@pytest.mark.parametrize("order", [list, reversed])
def test_an_address_is_listed_once_and_served_only_while_ready(copies, draining, order):
    items = [endpoint_slice(f"s{n}", copy) for n, copy in enumerate(order(copies))]
    assert replicas(*items) == [Found(f"http://{A}:8000", draining=draining)]


def test_a_pod_is_listed_in_one_family():
    six = endpoint_slice("six", endpoint("fd00:0::1", "pod"), family="IPv6")
    named = endpoint_slice("named", endpoint("engine.test"), family="FQDN")
    assert replicas(six, named) == [Found("http://[fd00::1]:8000")]
    assert replicas(six, endpoint_slice("four", endpoint(A, "pod"))) == [Found(f"http://{A}:8000")]
    # An empty IPv4 slice shows that the pod will get an IPv4 address, so its IPv6 one is not used.
    assert replicas(six, endpoint_slice("four", ports={})) == []


@pytest.mark.parametrize(
    ("source", "ports", "expected"),
    [
        ("k8s://llm/engine", {"api": 1}, Found(f"http://{A}:1")),
        ("k8s://llm/engine", {"metrics": 1, "http": 2}, Found(f"http://{A}:2")),
        ("k8s://llm/engine:api", {"http": 1, "api": 2}, Found(f"http://{A}:2")),
        ("k8s://llm/engine:2", {"http": 1, "api": 2}, Found(f"http://{A}:2")),
        ("k8s://llm/engine:2", {}, Found(f"http://{A}:2")),
        ("k8s+https://llm/engine", {"http": 1, "https": 2}, Found(f"https://{A}:2", "engine.llm.svc")),
    ],
)
def test_the_port_is_the_one_named_or_the_only_one_or_http(source, ports, expected):
    assert replicas(endpoint_slice("s", endpoint(A), ports=ports), source=source) == [expected]


@pytest.mark.parametrize("port", ["", ":80", ":web"])
def test_the_error_for_a_missing_port_lists_the_pods_ports(port):
    item = endpoint_slice("s", endpoint(A), ports={"api": 8000, "metrics": 9000})
    assert "(api 8000, metrics 9000)" in replicas(item, source=f"k8s://llm/engine{port}").reason


def test_a_named_port_may_differ_between_pods():
    old, new = (endpoint_slice(at, endpoint(at), ports={"http": port}) for at, port in [(A, 1), (B, 2)])
    assert replicas(old, new) == [Found(f"http://{A}:1"), Found(f"http://{B}:2")]


def test_a_replaced_slice_no_longer_counts_towards_the_bound(monkeypatch):
    monkeypatch.setattr(slices, "MAX_ENTRIES", 3)
    same = [endpoint_slice("s", endpoint(A), endpoint(B))] * 3
    assert len(replicas(*same)) == 2
    with pytest.raises(Unavailable, match="over 3 slices and endpoints"):
        replicas(*same, endpoint_slice("other"))
