"""Checks the self-check, which a backend may ask to have run at its first start."""

from contextlib import closing
from pathlib import Path
from tempfile import mkdtemp

from ferrule.backends.runner.model_runner import ModelRunner
from ferrule.backends.runner.self_check.check import SelfCheck
from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, NotApplicable, NotClaimed, require

checks = Checks("ops")


@checks.add(
    "self-check",
    rule="the self-check passes the backend's ops, and a second start finds its verdicts",
    cause="an op is wrong at one of the self-check's sizes, or `poisoning` spoils written arrays",
)
def self_check(target: BackendUnderTest) -> str:
    backend, folder = target.runner_backend(target.config()), Path(mkdtemp(dir=target.folder))
    if not backend.self_checks():
        raise NotClaimed("`self_checks` is false")
    target.stop_engine()

    def start() -> SelfCheck:
        with closing(backend.create_executor(target.plugins, rank=0)) as runner:
            if not isinstance(runner, ModelRunner):
                raise NotApplicable("the backend brings its own executor")
            check = SelfCheck(backend, target.plugins, runner.device, folder)
            fallbacks = runner.choose_ops(None, check.check_op).fallbacks
            require(not check.counts["failed"], "every op to pass", "; ".join(fallbacks))
        return check

    first, second = start(), start()
    cause = "`Device.fingerprint` holds something that differs from one start to the next"
    require(not second.counts["tried"], "nothing to be tried again", second.describe(), cause)
    return first.describe()
