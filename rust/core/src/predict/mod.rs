pub(crate) mod output_length;
pub(crate) mod speed;
pub(crate) mod tokens;
