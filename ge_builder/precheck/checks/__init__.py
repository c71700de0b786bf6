"""One file for each check, in the order in which they run."""

from ge_builder.precheck.base import Check
from ge_builder.precheck.checks.communication import Communication
from ge_builder.precheck.checks.cpu import Cpu
from ge_builder.precheck.checks.env_variable import EnvVariable
from ge_builder.precheck.checks.io import Io
from ge_builder.precheck.checks.npu import Npu
from ge_builder.precheck.checks.python_lib import PythonLib

CHECKS: dict[str, Check] = {
    check.name: check for check in (EnvVariable(), PythonLib(), Cpu(), Npu(), Communication(), Io())
}
