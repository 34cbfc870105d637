"""`--library`: turns conda-forge packages, folders, archives and sources into build prefixes."""
