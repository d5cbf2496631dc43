"""The SSL context, which trusts the same certificates as the vendors' SDKs."""

import os
import ssl
import sys
from contextlib import suppress
from functools import cache

import httpx
lazy import truststore

_NATIVE_STORE_PLATFORMS = ("darwin", "win32")
# A Python build with its own OpenSSL may not know the distribution's path.
_SYSTEM_BUNDLE_PATHS = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)


def get_ssl_context(is_https: bool) -> ssl.SSLContext:
    """Return a cached context, since loading CA certificates takes tens of milliseconds."""
    return _create_ssl_context(is_https, os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR"))


@cache
def _create_ssl_context(
    is_https: bool, ca_file: str | None, ca_directory: str | None
) -> ssl.SSLContext:
    if not is_https:
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_file or ca_directory:
        return httpx.create_ssl_context()  # It reads both variables.
    if sys.platform in _NATIVE_STORE_PLATFORMS:
        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # With OpenSSL, truststore reloads the certificates for each connection.
    context = httpx.create_ssl_context()  # certifi, for a system without a store
    paths = ssl.get_default_verify_paths()
    bundle_paths = {paths.openssl_cafile, next(filter(os.path.isfile, _SYSTEM_BUNDLE_PATHS), "")}
    for path in {os.path.realpath(path) for path in bundle_paths if path}:
        with suppress(OSError):
            context.load_verify_locations(cafile=path)
    if os.path.isdir(paths.openssl_capath):
        context.load_verify_locations(capath=paths.openssl_capath)
    return context
