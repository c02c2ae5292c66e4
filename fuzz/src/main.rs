//! Hands libFuzzer's inputs to the parser that `FUZZ_PARSER` names.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| expediter_fuzz::check(input));
