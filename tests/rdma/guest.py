"""Runs a command in an emulated machine whose kernel has Soft-RoCE, and exits with its status.

    guest.py COMMAND [ARGUMENT...]

It needs no root, no KVM and no hardware. The guest has no network card, sees this machine's files
read-only, and starts in the current folder with PATH and the KVFERRY_* variables.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PARTS = Path(__file__).resolve().parents[2] / ".deps/guest"
QEMU = "qemu-system-x86_64"
PATIENCE_S = 1800
# Soft-RoCE asks for its checksum by name, so no module lists that as a dependency.
MODULES = "virtio_pci 9pnet_virtio 9p veth dummy sch_netem crc32_generic ib_uverbs rdma_rxe"

INIT = """#!/busybox sh
for module in {modules}; do /busybox insmod /$module.ko; done
share() {{ /busybox mount -t 9p -o trans=virtio,msize=512000$3 $1 $2; }}
share root /host ,ro,cache=loose
for pair in proc:proc sysfs:sys devtmpfs:dev tmpfs:run; do
  /busybox mount -t ${{pair%:*}} none /host/${{pair#*:}}
done
/busybox mkdir -m 1777 /host/dev/shm /host/run/tmp /host/run/guest
/busybox ln -s /proc/self/fd /host/dev/fd
share exchange /host/run/guest
exec /busybox switch_root /host /bin/bash /run/guest/job
"""

JOB = """ulimit -l unlimited
(cd {folder} && env -i {command}) </dev/null &>/dev/ttyS1
echo $? >/run/guest/status
stty -F /dev/ttyS1 drain sane
echo o >/proc/sysrq-trigger
sleep 10
"""


def in_loading_order(names, found):
    for name in names:
        file = PARTS / "modules" / f"{name}.ko"
        if name and name not in found and file.exists():  # the others are built in
            needed = re.search(rb"\0depends=([^\0]*)", file.read_bytes())[1].decode()
            in_loading_order(needed.split(","), found).append(name)
    return found


def pack_initial_files(folder):
    modules = in_loading_order(MODULES.split(), [])
    tree = folder / "tree"
    (tree / "host").mkdir(parents=True)
    shutil.copy(PARTS / "busybox", tree)
    for name in modules:
        shutil.copy(PARTS / "modules" / f"{name}.ko", tree)
    (tree / "init").write_text(INIT.format(modules=" ".join(modules)))
    (tree / "init").chmod(0o755)
    names = "\n".join(os.listdir(tree)).encode()
    pack = [PARTS / "busybox", "cpio", "-o", "-H", "newc", "-F", folder / "initrd"]
    subprocess.run(pack, input=names, cwd=tree, check=True, capture_output=True)


def boot(folder):
    shared = "local,security_model=none,multidevs=remap"
    options = [
        ("-accel", "tcg"),
        ("-cpu", "Nehalem"),  # NumPy's least; wider vectors are slower to emulate
        ("-smp", "2"),
        ("-m", "3G"),
        ("-nic", "none"),
        ("-display", "none"),
        ("-kernel", PARTS / "vmlinuz"),
        ("-initrd", folder / "initrd"),
        ("-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests"),
        ("-serial", f"file:{folder}/console"),
        ("-serial", "stdio"),
        ("-virtfs", f"{shared},mount_tag=root,path=/,readonly=on"),
        ("-virtfs", f"{shared},mount_tag=exchange,path={folder}"),
    ]
    words = [QEMU, "-nodefaults", "-no-reboot", *(word for pair in options for word in pair)]
    subprocess.run(words, stdin=subprocess.DEVNULL, timeout=PATIENCE_S, check=True)


def main(command):
    if not shutil.which(QEMU) or not PARTS.exists():
        print("SKIPPED the RDMA tests: scripts/setup has their guest only on Debian 12 for x86-64")
        return 0
    variables = {name: value for name, value in os.environ.items() if name.startswith("KVFERRY_")}
    variables |= {"PATH": os.environ["PATH"] + ":/usr/sbin", "TMPDIR": "/run/tmp"}
    words = [f"{name}={value}" for name, value in variables.items()] + command
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = JOB.format(folder=shlex.quote(os.getcwd()), command=shlex.join(words))
        (folder / "job").write_text(job)
        pack_initial_files(folder)
        boot(folder)
        if not (folder / "status").exists():
            sys.exit("The guest died:\n" + (folder / "console").read_text(errors="replace")[-4000:])
        return int((folder / "status").read_text())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
