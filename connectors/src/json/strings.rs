//! Finds where a JSON string ends, checking its escapes on the way.

use super::cursor::{Step, Stop};

/// From just past an opening quote: the closing quote's offset, and whether escapes came before it.
#[inline(always)]
pub fn end(bytes: &[u8], start: usize) -> Step<(usize, bool)> {
    if let Some(window) = bytes.get(start..).and_then(<[u8]>::first_chunk) {
        let found = specials(window);
        let offset = found.trailing_zeros() as usize;
        if found != 0 && window[offset & 15] == b'"' {
            return Ok((start + offset, false));
        }
    }
    longer_end(bytes, start)
}

/// Ids and names end within one more step; blocks pay off only for prose.
#[inline(never)]
fn longer_end(bytes: &[u8], start: usize) -> Step<(usize, bool)> {
    if let Some(window) = bytes.get(start..).and_then(<[u8]>::first_chunk::<48>) {
        let parts = window.as_chunks().0;
        let found = u64::from(specials(&parts[0]))
            | u64::from(specials(&parts[1])) << 16
            | u64::from(specials(&parts[2])) << 32;
        let offset = found.trailing_zeros() as usize;
        if window.get(offset) == Some(&b'"') {
            return Ok((start + offset, false));
        }
    }
    long_end(bytes, start)
}

/// One bit per byte: quotes, backslashes and control characters.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn specials(window: &[u8; 16]) -> u32 {
    use std::arch::x86_64::*;
    // SAFETY: every x86-64 processor has SSE2, and the load reads exactly `window`.
    unsafe {
        let bytes = _mm_loadu_si128(window.as_ptr().cast());
        let backslashes = _mm_cmpeq_epi8(bytes, _mm_set1_epi8(b'\\' as i8));
        // Flipping these bits leaves the control characters and the quote as the 33 lowest signed bytes.
        let others =
            _mm_cmplt_epi8(_mm_xor_si128(bytes, _mm_set1_epi8(0x82u8 as i8)), _mm_set1_epi8(i8::MIN + 33));
        _mm_movemask_epi8(_mm_or_si128(backslashes, others)) as u32
    }
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn specials(window: &[u8; 16]) -> u32 {
    let masks = portable_masks(window);
    (masks.quotes | masks.backslashes | masks.controls) as u32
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

impl Masks {
    /// The masks of the block's last `count` bytes.
    #[inline(always)]
    fn last(self, count: usize) -> Self {
        let [quotes, backslashes, controls, letters] =
            [self.quotes, self.backslashes, self.controls, self.letters]
                .map(|mask| mask.unbounded_shr(64 - count as u32));
        Self { quotes, backslashes, controls, letters }
    }
}

#[inline(always)]
fn long_end(bytes: &[u8], at: usize) -> Step<(usize, bool)> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi1") {
        // SAFETY: the processor has just been found to have both.
        return unsafe { avx2_end(bytes, at) };
    }
    portable_end(bytes, at)
}

#[inline(never)]
fn portable_end(bytes: &[u8], at: usize) -> Step<(usize, bool)> {
    scan(bytes, at, portable_masks)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,bmi1")]
fn avx2_end(bytes: &[u8], at: usize) -> Step<(usize, bool)> {
    use std::arch::x86_64::*;
    scan(
        bytes,
        at,
        #[inline(always)]
        |block| {
            let mut masks = Masks::default();
            for (index, half) in block.as_chunks::<32>().0.iter().enumerate() {
                // SAFETY: the load reads exactly `half`.
                let half = unsafe { _mm256_loadu_si256(half.as_ptr().cast()) };
                let equal = |byte: u8| _mm256_cmpeq_epi8(half, _mm256_set1_epi8(byte as i8));
                let bits = |lanes| u64::from(_mm256_movemask_epi8(lanes) as u32) << (32 * index);
                masks.quotes |= bits(equal(b'"'));
                masks.backslashes |= bits(equal(b'\\'));
                masks.controls |=
                    bits(_mm256_cmpeq_epi8(half, _mm256_min_epu8(half, _mm256_set1_epi8(0x1f))));
                masks.letters |= bits(_mm256_or_si256(equal(b'n'), equal(b't')));
            }
            masks
        },
    )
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
fn scan(bytes: &[u8], at: usize, classify: impl Fn(&[u8; 64]) -> Masks) -> Step<(usize, bool)> {
    let (blocks, tail) = bytes.get(at..).unwrap_or_default().as_chunks();
    let mut scan = Scan { at, carry: 0, escapes: 0 };
    for block in blocks {
        if let Some(end) = scan.step(bytes, classify(block)) {
            return end;
        }
    }
    let masks = match bytes.last_chunk() {
        Some(last) => classify(last).last(tail.len()),
        None => {
            let mut padded = [0; 64];
            padded[..tail.len()].copy_from_slice(tail);
            classify(&padded)
        }
    };
    // Without a closing quote, the text is torn.
    scan.step(bytes, masks).unwrap_or(Err(Stop(bytes.len())))
}

struct Scan {
    at: usize,
    /// 1 if the last block ended in a backslash that escapes this block's first byte.
    carry: u64,
    escapes: u64,
}

impl Scan {
    /// `None` if the string goes on past this block.
    #[inline(always)]
    fn step(&mut self, bytes: &[u8], masks: Masks) -> Option<Step<(usize, bool)>> {
        const ODD: u64 = 0xaaaa_aaaa_aaaa_aaaa;
        // Subtraction ripples through each run of backslashes and tells odd runs from even ones.
        let starts = masks.backslashes & !self.carry;
        let runs = ((starts << 1) | ODD).wrapping_sub(starts) ^ ODD;
        let escaped = runs ^ (masks.backslashes | self.carry);
        self.carry = (runs & masks.backslashes) >> 63;

        let stops = (masks.quotes & !escaped) | masks.controls;
        let inside = stops.wrapping_sub(1) & !stops;
        self.escapes |= masks.backslashes & inside;
        let mut unusual = escaped & inside & !(masks.quotes | masks.backslashes | masks.letters);
        while unusual != 0 {
            if let Err(stop) = check_escape(bytes, self.at + unusual.trailing_zeros() as usize) {
                return Some(Err(stop));
            }
            unusual &= unusual - 1;
        }
        if stops == 0 {
            self.at += 64;
            return None;
        }
        let end = self.at + stops.trailing_zeros() as usize;
        Some(if masks.controls & (inside + 1) == 0 { Ok((end, self.escapes != 0)) } else { Err(Stop(end)) })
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
pub fn unescape(written: &str) -> String {
    let mut text = String::with_capacity(written.len());
    unescape_into(written, &mut text);
    text
}

pub fn unescape_into(mut rest: &str, text: &mut String) {
    while let Some(at) = memchr::memchr(b'\\', rest.as_bytes()) {
        text.push_str(&rest[..at]);
        rest = &rest[at..];
        let escape = &rest[1..];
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
    text.push_str(rest);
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
            assert_eq!(portable_end(text.as_bytes(), 0), end(text.as_bytes(), 0), "{text}");
        }
    }

    #[test]
    fn half_a_surrogate_pair_is_replaced() {
        assert_eq!(unescape(r"a\ud83d\ude00\ud83d b\n"), "a😀\u{fffd} b\n");
    }
}
