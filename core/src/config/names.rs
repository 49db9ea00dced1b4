//! The variables that errors about a file or a rule have to name.

pub(super) const RDMA_KEY_FILE: &str = "ACCEL_RDMA_KEY_FILE";
pub(super) const RULES: &str = "ACCEL_RULES";
pub(super) const CONFIG_FILE: &str = "ACCEL_CONFIG_FILE";
