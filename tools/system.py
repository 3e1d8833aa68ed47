"""Find the system's parts that the site and the tests need, and install those that are missing."""

from __future__ import annotations

import ctypes.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

CHROMIUM_NAMES = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "google-chrome-stable",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
)
VULKAN_FOLDERS = ("/usr/share/vulkan/icd.d", "/usr/local/share/vulkan/icd.d", "/etc/vulkan/icd.d")


class SetupError(Exception):
    """Something is missing that the user has to supply."""


@dataclass(frozen=True)
class Part:
    """Something that the system supplies. `packages` maps a family of systems to its install command."""

    title: str
    is_present: Callable[[], object]
    packages: dict[str, str]


def find_chromium() -> str | None:
    """The browser that LINMAT_CHROMIUM names, else the first Chromium or Chrome found."""
    chosen = os.environ.get("LINMAT_CHROMIUM")
    if not chosen:
        return next(filter(None, map(shutil.which, CHROMIUM_NAMES)), None)
    path = shutil.which(chosen)
    if path is None:
        raise SetupError(f"LINMAT_CHROMIUM is {chosen!r}, which is not a program. Correct it or unset it.")
    return path


def has_vulkan() -> bool:
    """Whether wgpu will find an adapter. Only Linux comes without one."""
    if sys.platform != "linux":
        return True
    # Mesa's hardware drivers are often there without their hardware; lavapipe and NVIDIA's come with an adapter.
    drivers = [path.name for folder in VULKAN_FOLDERS for path in Path(folder).glob("*.json")]
    return bool(ctypes.util.find_library("vulkan")) and any(name.startswith(("lvp", "nvidia")) for name in drivers)


def _packages(*, debian: str, fedora: str, arch: str, macos: str | None = None) -> dict[str, str]:
    commands = {
        "debian": f"apt-get install -y --no-install-recommends {debian}",
        "fedora": f"dnf install -y {fedora}",
        "arch": f"pacman -S --needed --noconfirm {arch}",
    }
    return commands if macos is None else {**commands, "macos": f"brew install {macos}"}


PARTS = {
    "git": Part("git", lambda: shutil.which("git"), _packages(debian="git", fedora="git", arch="git", macos="git")),
    "npm": Part("npm", lambda: shutil.which("npm"), _packages(debian="npm", fedora="npm", arch="npm", macos="node")),
    "chromium": Part(
        "Chromium (or a Chrome named by LINMAT_CHROMIUM)",
        find_chromium,
        {
            **_packages(debian="chromium", fedora="chromium", arch="chromium", macos="--cask google-chrome"),
            "ubuntu": "snap install chromium",
        },
    ),
    "webkit": Part(
        "WebKitGTK's WebDriver and Xvfb",
        lambda: sys.platform != "linux" or (shutil.which("WebKitWebDriver") and shutil.which("Xvfb")),
        _packages(
            debian="webkit2gtk-driver xvfb",
            fedora="webkitgtk6.0 xorg-x11-server-Xvfb",
            arch="webkitgtk-6.0 xorg-server-xvfb",
        ),
    ),
    "vulkan": Part(
        "a Vulkan driver",
        has_vulkan,
        _packages(
            debian="libvulkan1 mesa-vulkan-drivers",
            fedora="vulkan-loader mesa-vulkan-drivers",
            arch="vulkan-icd-loader vulkan-swrast",
        ),
    ),
}


def venv_module(python: str, version: str) -> Part:
    """The part that lets this Python make environments, which Debian packages separately."""
    return Part(
        f"the venv module of Python {version}",
        lambda: _succeeds([python, "-c", "import ensurepip, venv"]),
        _packages(debian=f"python{version}-venv", fedora="python3-libs", arch="python"),
    )


def system_families() -> list[str]:
    """Names for this system, the most specific first: ["ubuntu", "debian"]."""
    if sys.platform == "darwin":
        return ["macos"]
    try:
        release = platform.freedesktop_os_release()
    except (OSError, AttributeError):  # The Python that runs set-up may be older than this function.
        return []
    return [release["ID"], *release.get("ID_LIKE", "").split()]


def require(parts: list[Part]) -> None:
    """Install what is missing if that needs no password. Raise, naming each command, for what is left."""
    families = system_families()
    advice = []
    for part in parts:
        if part.is_present():
            continue
        command = next((part.packages[name] for name in families if name in part.packages), None)
        if command is None:
            advice.append(f"{part.title}: install it with your system's package manager")
            continue
        _try_to_install(part.title, command)
        if not part.is_present():
            advice.append(f"{part.title}: {command if command.startswith('brew') else 'sudo ' + command}")
    if advice:
        raise SetupError("These are missing. Install them, then try again.\n  " + "\n  ".join(advice))


def _try_to_install(title: str, command: str) -> None:
    words = shlex.split(command)
    if not shutil.which(words[0]):
        return
    # Homebrew belongs to the user and refuses to run as root.
    if words[0] == "brew" or os.geteuid() == 0:
        prefix = []
    elif shutil.which("sudo") and _succeeds(["sudo", "-n", "true"]):
        prefix = ["sudo", "-n"]
    else:
        return
    print(f"Installing {title}: {shlex.join(prefix + words)}", flush=True)
    if words[0] == "apt-get":
        # A new machine has no package lists. One unreachable source should not stop the install.
        subprocess.run([*prefix, "apt-get", "update", "-qq"], check=False)
        prefix += ["env", "DEBIAN_FRONTEND=noninteractive"]
    subprocess.run(prefix + words, check=False, stdin=subprocess.DEVNULL)


def _succeeds(command: list[str]) -> bool:
    return subprocess.run(command, capture_output=True, check=False).returncode == 0
