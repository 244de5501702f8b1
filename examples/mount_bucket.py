"""Mounts an S3 bucket in a sandbox with rclone, and works on its objects as files.

    aws configure export-credentials | caisson secret set AWS --kind aws \\
        --host s3.us-east-1.amazonaws.com --path /my-bucket
    python examples/mount_bucket.py https://s3.us-east-1.amazonaws.com my-bucket

The sandbox holds only a placeholder for the key. The gateway signs each request that rclone makes.
"""

import argparse
import shlex
import shutil
import sys
from collections import Counter
from urllib.parse import urlsplit

from caisson import CaissonError, Sandbox


def main(endpoint: str, bucket: str, region: str, rclone: str) -> None:
    # A secret named AWS fills AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, which rclone reads.
    env = {
        "RCLONE_S3_ENV_AUTH": "true",
        "RCLONE_S3_PROVIDER": "Other",
        "RCLONE_S3_ENDPOINT": endpoint,
        "RCLONE_S3_REGION": region,
        "RCLONE_S3_NO_CHECK_BUCKET": "true",
    }
    allow = [urlsplit(endpoint).netloc]
    with Sandbox.create(allow=allow, secrets=["AWS"], env=env, lifetime="1h") as box:
        print("The sandbox's key is", box.run("echo $AWS_SECRET_ACCESS_KEY").stdout.strip())
        box.files.upload(rclone, "rclone")

        remote = shlex.quote(f":s3:{bucket}")
        box.run(f"mkdir bucket && ./rclone mount --daemon {remote} bucket", check=True)
        # The mount is private to the account that made it, so it cannot be given as `cwd`.
        sums = "find . -maxdepth 1 -type f ! -name SHA256SUMS -exec sha256sum {} + > /tmp/sums"
        box.run(f"cd bucket && {sums} && cp /tmp/sums SHA256SUMS", timeout="30m", check=True)
        print(box.run("cat bucket/SHA256SUMS", check=True).stdout, end="")
        box.run("fusermount3 -u bucket", check=True)

    signed = Counter(each.method for each in box.client.audit.records(box.id) if each.secrets)
    del signed[""]
    print("The gateway signed", ", ".join(f"{n} {method}" for method, n in sorted(signed.items())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write SHA256SUMS for the top of a bucket.")
    parser.add_argument("endpoint", help="such as https://s3.us-east-1.amazonaws.com")
    parser.add_argument("bucket", help="its name, or NAME/FOLDER")
    parser.add_argument("--region", default="us-east-1")
    parser.add_argument("--rclone", default=shutil.which("rclone"), help="a build for Linux x86_64")
    arguments = parser.parse_args()
    if not arguments.endpoint.startswith("https://"):
        parser.error("give an https:// endpoint")
    if not arguments.rclone:
        parser.error("install rclone, or name it with --rclone")
    try:
        main(arguments.endpoint, arguments.bucket, arguments.region, arguments.rclone)
    except CaissonError as error:
        sys.exit(str(error))
