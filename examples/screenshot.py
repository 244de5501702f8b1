"""Takes a screenshot of a web page, with a browser that can reach only the hosts that you name.

    python examples/screenshot.py https://example.com [--allow cdn.example.com]

It ends with the hosts that the gateway refused, which are those to add if the page looks bare.
"""

import argparse
import sys
from pathlib import Path
from urllib.parse import urlsplit

from caisson import CaissonError, Sandbox

PICTURE = Path("screenshot.png")
CHROMIUM = [
    "chromium",
    "--screenshot=screenshot.png",
    "--window-size=1280,800",
    "--hide-scrollbars",
    # Gives the page's scripts time to fetch and draw.
    "--virtual-time-budget=10000",
]


def main(url: str, others: list[str]) -> None:
    allow = [urlsplit(url).netloc, *others]
    with Sandbox.create("browser", memory="1G", allow=allow, lifetime="1h") as box:
        box.run([*CHROMIUM, url], timeout="10m", check=True)
        box.files.download("screenshot.png", PICTURE, max_size=50 << 20)
    print(f"The screenshot is in {PICTURE.resolve()}")

    records = list(box.client.audit.records(box.id))
    for outcome in ("allowed", "denied"):
        hosts = {each.host for each in records if each.outcome == outcome and each.host}
        print(f"{outcome}: {', '.join(sorted(hosts)) or 'none'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Take a screenshot in a sandbox.")
    parser.add_argument("url")
    parser.add_argument("--allow", action="append", default=[], help="another host that it needs")
    arguments = parser.parse_args()
    if not arguments.url.startswith(("http://", "https://")):
        parser.error("the URL must begin with http:// or https://")
    try:
        main(arguments.url, arguments.allow)
    except CaissonError as error:
        sys.exit(str(error))
