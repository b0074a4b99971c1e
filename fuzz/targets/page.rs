#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    layerdiff_fuzz::page(input);
});
