import platform
import subprocess
import sys

import pytest

FAULTS = """
import resource
from mmood.runtime.memory import keep_freed_memory

def resident_pages():
    return int(open("/proc/self/statm").read().split()[1])

def faults_of_a_step():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * (128 << 20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

before = resident_pages()
keep_freed_memory()
print(resident_pages() - before, faults_of_a_step(), faults_of_a_step())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's heap is tuned.")
def test_freed_memory_is_used_again_and_the_reserve_costs_none():
    printed = subprocess.run([sys.executable, "-c", FAULTS], check=True, capture_output=True).stdout
    reserve, first, second = map(int, printed.split())
    assert reserve < 5000 and second < 10 < first
