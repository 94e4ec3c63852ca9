//! Finds where a JSON string ends, checking its escapes on the way.

use super::cursor::{Step, Stop};

/// From just past an opening quote: the closing quote's offset, and whether escapes came before it.
#[inline(always)]
pub fn end(bytes: &[u8], start: usize) -> Step<(usize, bool)> {
    // Keys and ids end within a few short steps; blocks pay off only for prose.
    let mut at = start;
    while let Some(window) = bytes.get(at..at + 16).and_then(<[u8]>::first_chunk) {
        let (quotes, others) = specials(window);
        if quotes & others.wrapping_sub(1) & !others != 0 {
            return Ok((at + quotes.trailing_zeros() as usize, false));
        }
        if others != 0 || at - start >= 48 {
            break;
        }
        at += 16;
    }
    long_end(bytes, at)
}

/// One bit per byte: the quotes, and the backslashes and control characters.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn specials(window: &[u8; 16]) -> (u32, u32) {
    use std::arch::x86_64::*;
    // SAFETY: every x86-64 processor has SSE2, and the load reads exactly `window`.
    unsafe {
        let bytes = _mm_loadu_si128(window.as_ptr().cast());
        let quotes = _mm_cmpeq_epi8(bytes, _mm_set1_epi8(b'"' as i8));
        let backslashes = _mm_cmpeq_epi8(bytes, _mm_set1_epi8(b'\\' as i8));
        let controls = _mm_cmpeq_epi8(bytes, _mm_min_epu8(bytes, _mm_set1_epi8(0x1f)));
        (_mm_movemask_epi8(quotes) as u32, _mm_movemask_epi8(_mm_or_si128(backslashes, controls)) as u32)
    }
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn specials(window: &[u8; 16]) -> (u32, u32) {
    let masks = portable_masks(window);
    (masks.quotes as u32, (masks.backslashes | masks.controls) as u32)
}

/// One bit per byte of a block.
#[derive(Debug, Default, PartialEq)]
struct Masks {
    quotes: u64,
    backslashes: u64,
    controls: u64,
    /// `n` and `t`, which with the quote and the backslash make nearly all escapes.
    letters: u64,
}

#[inline(never)]
fn long_end(bytes: &[u8], at: usize) -> Step<(usize, bool)> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has just been found to have AVX2.
        return unsafe { avx2_end(bytes, at) };
    }
    scan(bytes, at, portable_masks)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn avx2_end(bytes: &[u8], at: usize) -> Step<(usize, bool)> {
    use std::arch::x86_64::*;
    scan(bytes, at, |block| {
        let mut masks = Masks::default();
        for (index, half) in block.as_chunks::<32>().0.iter().enumerate() {
            // SAFETY: the load reads exactly `half`.
            let half = unsafe { _mm256_loadu_si256(half.as_ptr().cast()) };
            let equal = |byte: u8| _mm256_cmpeq_epi8(half, _mm256_set1_epi8(byte as i8));
            let bits = |lanes| u64::from(_mm256_movemask_epi8(lanes) as u32) << (32 * index);
            masks.quotes |= bits(equal(b'"'));
            masks.backslashes |= bits(equal(b'\\'));
            masks.controls |= bits(_mm256_cmpeq_epi8(half, _mm256_min_epu8(half, _mm256_set1_epi8(0x1f))));
            masks.letters |= bits(_mm256_or_si256(equal(b'n'), equal(b't')));
        }
        masks
    })
}

/// Eight bytes at a time, in ordinary registers.
#[inline(always)]
fn portable_masks<const N: usize>(block: &[u8; N]) -> Masks {
    const ONES: u64 = u64::MAX / 255;
    const LOW: u64 = ONES * 0x7f;
    let mut masks = Masks::default();
    for (index, word) in block.as_chunks::<8>().0.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        let zeros = |word: u64| !(((word & LOW) + LOW) | word | LOW);
        let equal = |byte: u8| zeros(word ^ (ONES * u64::from(byte)));
        let bits = |high: u64| ((high >> 7).wrapping_mul(0x0102_0408_1020_4080) >> 56) << (8 * index);
        masks.quotes |= bits(equal(b'"'));
        masks.backslashes |= bits(equal(b'\\'));
        masks.controls |= bits(zeros(word & (ONES * 0xe0)));
        masks.letters |= bits(equal(b'n') | equal(b't'));
    }
    masks
}

#[inline(always)]
fn scan(bytes: &[u8], mut at: usize, classify: impl Fn(&[u8; 64]) -> Masks) -> Step<(usize, bool)> {
    const ODD: u64 = 0xaaaa_aaaa_aaaa_aaaa;
    // Whether the last block ended in a backslash that escapes this block's first byte.
    let mut carry = 0;
    let mut escapes = 0;
    // Zeros are control characters, so the padding stops a string that never ends.
    let mut padded;
    loop {
        let rest = bytes.get(at..).unwrap_or_default();
        let block = match rest.first_chunk() {
            Some(block) => block,
            None => {
                padded = [0; 64];
                padded[..rest.len()].copy_from_slice(rest);
                &padded
            }
        };
        let masks = classify(block);
        // Subtraction ripples through each run of backslashes and tells odd runs from even ones.
        let starts = masks.backslashes & !carry;
        let runs = ((starts << 1) | ODD).wrapping_sub(starts) ^ ODD;
        let escaped = runs ^ (masks.backslashes | carry);
        carry = (runs & masks.backslashes) >> 63;

        let stops = (masks.quotes & !escaped) | masks.controls;
        let inside = stops.wrapping_sub(1) & !stops;
        escapes |= masks.backslashes & inside;
        let mut unusual = escaped & inside & !(masks.quotes | masks.backslashes | masks.letters);
        while unusual != 0 {
            check_escape(bytes, at + unusual.trailing_zeros() as usize)?;
            unusual &= unusual - 1;
        }
        if stops != 0 {
            let end = at + stops.trailing_zeros() as usize;
            return if masks.controls & (inside + 1) == 0 { Ok((end, escapes != 0)) } else { Err(Stop(end)) };
        }
        at += 64;
    }
}

#[inline(always)]
fn check_escape(bytes: &[u8], at: usize) -> Step {
    match bytes.get(at..) {
        Some([b'/' | b'b' | b'f' | b'r', ..]) => Ok(()),
        Some([b'u', a, b, c, d, ..]) if [a, b, c, d].iter().all(|digit| digit.is_ascii_hexdigit()) => Ok(()),
        _ => Err(Stop(at)),
    }
}

/// Resolves the escapes of a checked string. Half a surrogate pair, which JavaScript writes when it
/// cuts text short, becomes U+FFFD.
pub fn unescape(mut rest: &str) -> String {
    let mut text = String::with_capacity(rest.len());
    while let Some((plain, escape)) = rest.split_once('\\') {
        text.push_str(plain);
        rest = &rest[plain.len()..];
        if escape.starts_with('u') {
            let units = std::iter::from_fn(|| {
                let (digits, after) = rest.strip_prefix("\\u")?.split_at_checked(4)?;
                rest = after;
                u16::from_str_radix(digits, 16).ok()
            });
            text.extend(char::decode_utf16(units).map(|unit| unit.unwrap_or(char::REPLACEMENT_CHARACTER)));
            continue;
        }
        let mut after = escape.chars();
        text.extend(after.next().map(|letter| match letter {
            'n' => '\n',
            't' => '\t',
            'r' => '\r',
            'b' => '\u{8}',
            'f' => '\u{c}',
            itself => itself,
        }));
        rest = after.as_str();
    }
    text + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_portable_scan_agrees_with_the_vector_one() {
        let mut random = fastrand::Rng::with_seed(7);
        let pieces = ["abcdefgh", "é", "\\\\", "\\\"", "\\n", "\\u00e9", "\\/", "t", "\u{7f}", " "];
        let hazards = ["\"", "\"", "\"", "\\", "\n", "\\x", "\\u12", ""];
        for _ in 0..3000 {
            let mut text: String = (0..random.usize(..90)).map(|_| pieces[random.usize(..10)]).collect();
            text.extend([hazards[random.usize(..8)], "tail", hazards[random.usize(..8)]]);
            assert_eq!(scan(text.as_bytes(), 0, portable_masks), end(text.as_bytes(), 0), "{text}");
        }
    }

    #[test]
    fn half_a_surrogate_pair_is_replaced() {
        assert_eq!(unescape(r"a\ud83d\ude00\ud83d b\n"), "a😀\u{fffd} b\n");
    }
}
