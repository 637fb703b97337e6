import re
import subprocess
import sys

import pytest
from sanitizer_support import run_pytest

REPORT = "--devguard-report=report.json"

CORRECT = """
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

def test_PASSED_guarded(x):
    assert library.GPUS_AT_IMPORT >= 2
    for same in (x.cpu().cuda(), x.cpu().to("cuda:0"), library.make(device="cuda")):
        assert torch.equal(library.safe(same), 2 * x)

def test_PASSED_launch_written_in_the_test(x):
    library.double_kernel[(1,)](x, x, library.SIZE)
    assert x.sum() == 2 * library.SIZE

def test_PASSED_launch_through_the_librarys_wrapper_of_run(x, monkeypatch):
    monkeypatch.setattr(library.double_kernel, "run", library.logged(library.double_kernel.run))
    library.double_kernel[(1,)](x, x, library.SIZE)

@pytest.mark.parametrize("index", [1, 0])
def test_PASSED_selects_a_gpu(index):
    torch.cuda.set_device(index)
    assert torch.cuda.current_device() == library.safe(library.make("cuda")).get_device() == index

def test_PASSED_backward(x):
    x.requires_grad_().register_hook(library._helper)
    (2 * x).sum().backward()

def test_PASSED_device_in_a_config(x):
    assert library.add_ones(x, library.Config("cuda")).device == x.device

def test_PASSED_loads_onto_cuda(x, tmp_path):
    torch.save(x.cpu(), tmp_path / "x.pt")
    assert torch.load(tmp_path / "x.pt", map_location="cuda").device == x.device

def test_PASSED_default_device(x):
    with torch.device("cuda"):
        assert library.add_ones(x, library.Config(None)).device == x.device

def test_PASSED_library_makes_its_own_tensors(x):
    assert torch.equal(library.example(), 2 * x)
    assert torch.equal(library.guarded_by_name("cuda"), 2 * x)

@pytest.mark.parametrize("device", [0, 1, "cuda"])
def test_PASSED_the_test_guards(device):
    with torch.cuda.device(device):
        library.second(library.make("cuda"))

def test_PASSED_the_test_selects_a_stream(x):
    torch.cuda.set_stream(torch.cuda.Stream(x.device))
    library.second(x)

def test_PASSED_with_its_own_block(two_devices):
    assert torch.ones(1, device="cuda").device == two_devices.current

def test_PASSED_assert_device_safe():
    assert_device_safe(library.safe, torch.ones(library.SIZE))
    with pytest.raises(DeviceSafetyError):
        assert_device_safe(library.unguarded, torch.ones(library.SIZE))

@pytest.mark.parametrize("kind", [DeviceSafetyError, RuntimeError])
def test_PASSED_expected(x, kind):
    with pytest.raises(kind, match="double_kernel"):
        library.unguarded(x)

class Case(unittest.TestCase):
    def test_PASSED_expected_by_unittest(self):
        with self.assertRaises(DeviceSafetyError):
            library.unguarded(library.make("cuda"))

@pytest.mark.devguard(check=False)
def test_PASSED_opted_out(x):
    assert x.get_device() == torch.cuda.current_device()
    library.device_left_changed(library._helper(x) or x)

@pytest.mark.devguard(peer_access=True)
def test_PASSED_peer_access(x):
    library.across(x, x.to("cuda:1"))
"""

FAULTY = """
from concurrent.futures import ThreadPoolExecutor

def test_FAILED_every_fault_and_right_numbers(x):
    for _ in range(3):
        x = library.second(library.first(x))
    print("doubled to", x[0].item())

@pytest.mark.parametrize(
    "device",
    [
        lambda: triton.runtime.driver.active.get_active_torch_device(),
        lambda: torch.cuda.current_device(),
        lambda: torch.accelerator.current_device_index(),
        lambda: library.get_device(),
        lambda: library.DEVICE,
        lambda: torch.cuda.set_device(0) or "cuda",
    ],
)
def test_FAILED_asks_for_the_current_device(device):
    library.unguarded(torch.ones(library.SIZE, device=device()))

def test_FAILED_names_the_second_gpu():
    library.unguarded(torch.ones(library.SIZE, device="cuda:1"))

@pytest.mark.parametrize("fault", [f.faulty for f in library.FAULTS])
def test_FAILED_each_kind(x, fault):
    print("wrong numbers" * (fault(x).tolist() != [2] * library.SIZE))

def test_FAILED_fixed_device_seen_from_the_second_gpu():
    torch.cuda.set_device(1)
    library.always_on_gpu_0(library.make("cuda"))

def test_FAILED_no_peer_access(x):
    library.across(x, x.to("cuda:1"))

def test_FAILED_helper(x):
    library._helper(x)

@pytest.fixture
def faulty_fixture(x):
    return library.unguarded(x)

def test_FAILED_in_a_fixture(faulty_fixture):
    pass

def test_FAILED_then_skipped(x):
    library.unguarded(x)
    pytest.skip()

def test_FAILED_beside_an_expected_error(x):
    with pytest.raises(RuntimeError, match="shape"):
        library.unguarded(x).view(3)

def test_FAILED_in_its_own_block(two_devices):
    library.unguarded(library.make(two_devices.other))

def test_FAILED_in_the_tests_thread():
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: library.unguarded(torch.ones(library.SIZE).cuda())).result()

class Case(unittest.TestCase):
    def test_FAILED_in_unittest(self):
        library.unguarded(library.make("cuda"))

def test_PASSED_afterwards(x):
    library.safe(x)
"""

FIXTURE = """
def test_PASSED_expected(two_devices):
    with pytest.raises(DeviceSafetyError):
        library.unguarded(library.make(two_devices.other))

def test_FAILED_unguarded(two_devices):
    library.unguarded(library.make(two_devices.other))

def test_FAILED_leak(two_devices):
    torch.cuda.set_device(two_devices.other)

@pytest.mark.devguard(peer_access=True)
def test_PASSED_peer_access(two_devices):
    library.across(library.make(two_devices.current), library.make(two_devices.other))

def test_PASSED_afterwards():
    assert torch.cuda.device_count() == library.GPUS_AT_IMPORT
"""

DRY = """
import functools

def check(y):
    if not y.all():
        raise AssertionError("zeros")
    torch.testing.assert_close(y, y + 1)

def decorated(test):
    return functools.wraps(test)(lambda **fixtures: test(**fixtures))

@decorated
def test_PASSED_whatever_the_numbers(x):
    y = library.safe(x)
    print("the kernel wrote", y.sum().item())
    assert y.all()
    check(y)
    with pytest.raises(AssertionError):
        assert False
    with pytest.raises(AssertionError, match="zeros"):
        check(y)
    if not y.all():
        pytest.fail("zeros")

def test_FAILED_after_a_comparison(x):
    assert library.safe(x).all()
    library.second(x)

def test_FAILED_behind_a_count_from_a_kernel(x):
    if library.count(x).item() > 0:
        library.second(x)

def test_FAILED_after_an_operator_that_only_gpus_have():
    q = torch.ones(1, 4, 2, 8, dtype=torch.float16, device="cuda")
    attention = torch.ops.aten._flash_attention_forward
    library.second(attention(q, q, q, None, None, 4, 4, 0.0, False, False)[0].flatten())

def test_PASSED_other_integers_are_true(x):
    offsets = torch.empty(2, dtype=torch.int32, device="cuda")
    unused = offsets[0].item()
    offsets[1] = 7
    library.count(x, offsets)
    print("integers", unused, offsets[0].item(), offsets[1].item())
    while library.count(x).item():
        pass

def test_FAILED_in_assert_device_safe(x):
    assert_device_safe(library.first, x)

def test_FAILED_in_a_graph(x):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        library.first(x)
    graph.replay()

def test_FAILED_in_an_operator(x):
    library.add_buffer(x)

def test_UNFINISHED_stopped_by_the_library(x):
    assert library.refuse(x)

def test_UNFINISHED_depends_on_numbers(x):
    1 / library.safe(x).sum().item()

def test_UNFINISHED_one_process_for_each_gpu():
    torch.multiprocessing.spawn(print, nprocs=2)

def test_PASSED_large_tensors_keep_shapes_and_indices():
    big = torch.randn(1 << 12, 1 << 18, device="cuda", requires_grad=True)  # 4 GiB
    (big[:, :4096] @ big).relu().sum().backward()
    wide, out = big.detach(), torch.empty(1 << 12, 1 << 12, device="cuda")
    assert torch.mm(wide, wide.T, out=out) is out  # minutes, if it ran
    print("resized", tuple(torch.neg(wide[0], out=out.new_empty(0)).shape))
    many = torch.zeros(1, 1 << 18, dtype=torch.long, device="cuda")
    torch.sparse_coo_tensor(many, wide[0], (1,), check_invariants=False).coalesce()
    compare = torch.testing.assert_close
    compare(big, big + 1, rtol=0, atol=0)
    last = torch.arange(1 << 20, device="cuda").flip(0)[0].item()
    print("shapes", tuple(big.grad.shape), big.grad.device, last)

@pytest.mark.xfail(strict=True)
def test_PASSED_a_strict_xfail(x):
    assert library.safe(x).sum() == -1

class Case(unittest.TestCase):
    def test_PASSED_in_unittest(self):
        self.assertTrue(library.safe(library.make("cuda")).all())
"""


def test_correct_code_raises_no_alarm(tmp_path):
    run = run_pytest(tmp_path, CORRECT, REPORT)
    run.assert_outcomes_match_names()
    assert run.status == 0
    assert "0 with faults" in run.output
    assert "made the tensors itself" in run.site("# own tensors")["note"]
    second = run.site("# second")
    assert (second["verdict"], second["launches"], second["tested"]) == ("untested", 4, 0)
    assert re.search("^safe .* only in backward", run.output, re.M)
    assert run.site("# across")["verdict"] == "safe"
    assert "the launch is written in test code" in run.output


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return run_pytest(tmp_path_factory.mktemp("faulty"), FAULTY, REPORT, "--tb=line", "-rfP")


def test_every_fault_fails_its_test(faulty):
    faulty.assert_outcomes_match_names()


def test_a_faulty_launch_is_run_where_it_belongs(tmp_path):
    output = run_pytest(tmp_path, FAULTY, "--devguard", "-k", "every_fault or each_kind").output
    assert "doubled to 64.0" in output
    assert "\nwrong numbers" not in output
    assert len(re.findall(r"^E .*library.py:\d+: double_kernel .*\(3 times\)", output, re.M)) == 2


def test_the_table_has_one_row_for_each_site(faulty):
    for comment in ("# first", "# second"):
        site = faulty.site(comment)
        assert (site["launches"], site["tested"], site["faults"]) == (3, 3, 3)
        row = rf"^fault +3 +3 +3 +library.py:{site['line']} +double_kernel +\S+every_fault\w+$"
        assert len(re.findall(row, faulty.output, re.M)) == 1
    assert "test_FAILED_helper calls the helper _helper directly" in faulty.output
    assert "[device_left_changed]: the current device was changed" in faulty.output


def test_the_linter_can_read_the_report(faulty):
    pytest.importorskip("libcst")  # the rest of this file also runs where the linter cannot
    from devguard.cli import observed

    site = faulty.site("# first")
    place = {"row": site["line"], "column": 5}
    row = {"filename": site["filename"], "location": place, "end_location": place}
    joined = observed.join(observed.read(str(faulty.report_path)), [{**row, "verdict": "guarded"}])
    assert joined[0].status == "disagree"


def test_workers_give_the_same_report(faulty, tmp_path):
    pytest.importorskip("xdist")
    run = run_pytest(tmp_path, FAULTY, REPORT, "-p", "xdist.plugin", "-n", "2")

    def sites(run):
        return [{**site, "filename": None} for site in run.report["sites"]]

    assert sorted(sites(run), key=str) == sorted(sites(faulty), key=str)


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("x + x", "no test launched a Triton kernel"),
        ("library.double_kernel[(1,)](x, x, library.SIZE)", "the launch is written in test code"),
    ],
)
def test_a_run_that_checks_nothing_fails(tmp_path, body, why):
    run = run_pytest(tmp_path, f"def test_PASSED_idle(x):\n    {body}", REPORT)
    run.assert_outcomes_match_names()
    assert (run.status, run.report["nothing_checked"]) == (1, why)
    assert f"nothing was checked, because {why}" in run.output


def test_a_fault_during_collection_fails_the_run(tmp_path):
    tests = 'library.first(library.make("cuda"))\ndef test_PASSED_safe(x):\n    library.safe(x)'
    run = run_pytest(tmp_path, tests, REPORT)
    run.assert_outcomes_match_names()
    assert (run.status, run.site("# first")["test"]) == (1, "importing test_project.py")


def test_a_dry_run_judges_by_faults_alone(tmp_path):
    run = run_pytest(tmp_path, DRY, "--devguard-dry", REPORT, "-rfP")
    run.assert_outcomes_match_names()
    assert "the kernel wrote 0.0" in run.output
    assert "integers 0 0 7" in run.output
    assert "resized (262144,)" in run.output
    assert f"shapes (4096, 262144) cuda:0 {2**20 - 1}" in run.output
    assert re.search(r"6 failed, 5 passed,.* 3 unfinished", run.output)
    reason, other, _ = run.report["unfinished"].values()
    assert "starts processes" in other
    assert re.fullmatch(r"ZeroDivisionError: .* \(test_project.py:\d+\)", reason)


def test_a_dry_run_does_not_excuse_an_error_about_both_gpus(tmp_path):
    tests = "def test_mask(x):\n    library.safe(x)\n    library.check_mask(x)"
    run = run_pytest(tmp_path, tests, "--devguard-dry", REPORT)
    assert (run.status, run.report["unfinished"]) == (1, {})
    assert "ValueError: got cuda:0 and cuda:1" in run.output


@pytest.mark.parametrize(
    ("tests", "option", "message"),
    [
        ("@pytest.mark.devguard(skip=True)\ndef test_a(): pass", REPORT, "takes check=False"),
        ("", "--devguard-report=library.py/report.json", "--devguard-report: "),
    ],
)
def test_bad_usage_is_refused_before_any_test(tmp_path, tests, option, message):
    run = run_pytest(tmp_path, tests, option)
    assert (run.status, message in run.output) == (pytest.ExitCode.USAGE_ERROR, True), run.output


def test_the_fixture(tmp_path):
    run_pytest(tmp_path, FIXTURE).assert_outcomes_match_names()


def test_the_plugin_loads_without_torch_or_what_pytest_6_lacks():
    program = """if True:
        import sys, pytest
        del pytest.StashKey, pytest.Stash, pytest.Config, pytest.Parser, pytest.CallInfo
        import devguard.pytest_plugin
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True)
