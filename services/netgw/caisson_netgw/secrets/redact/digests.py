"""The fields in which a host gives a checksum. They go when the gateway changes what they cover."""

_AMAZON = b"crc32 crc32c crc64nvme md5 sha1 sha256 sha512 xxhash3 xxhash64 xxhash128 type"

# Of the bytes in one response, which may be a range.
OF_PART = frozenset(
    {b"content-digest", b"content-md5", b"x-ms-content-crc64"}
    | {b"x-amz-checksum-" + kind for kind in _AMAZON.split()}
)
ALL = OF_PART | {
    *(b"digest", b"repr-digest", b"unencoded-digest"),
    *(b"x-amz-crc32", b"x-goog-hash", b"x-ms-blob-content-md5"),
    *(b"x-checksum-md5", b"x-checksum-sha1", b"x-checksum-sha256"),
}
