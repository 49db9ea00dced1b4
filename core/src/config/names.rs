//! The variables that more than the table has to name.

pub(super) const RDMA_KEY_FILE: &str = "ACCEL_RDMA_KEY_FILE";
pub(super) const RULES: &str = "ACCEL_RULES";
pub(super) const CONFIG_FILE: &str = "ACCEL_CONFIG_FILE";
pub(super) const PROFILE: &[&str] = &["ACCEL_PROFILE", "VMA_SPEC", "XLIO_SPEC"];
