"""Text that no parser expects."""

from hypothesis import strategies as st

JUNK = st.one_of(
    st.binary(max_size=4), st.sampled_from([b'"', b"\n", b",", b"-", b"9" * 25, b"e99", b"inf"])
)
