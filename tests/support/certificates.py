"""Real certificates, made for one test."""

import trustme

from psfluid.ps.transport import Tls

NAME = "psfluid.test"


def issue(folder, authority=None, names=(NAME,), not_after=None, **settings):
    """Write a certificate, its key and their authority into `folder`, and return the setting that names them."""
    folder.mkdir(exist_ok=True)
    authority = authority or trustme.CA()
    leaf = authority.issue_cert(*names, not_after=not_after)
    paths = [folder / f"{name}.pem" for name in ("certificate", "key", "authority")]
    for blob, path in zip((leaf.cert_chain_pems[0], leaf.private_key_pem, authority.cert_pem), paths, strict=True):
        blob.write_to_path(path)
    return Tls(*paths, **{"server_name": NAME, **settings})
