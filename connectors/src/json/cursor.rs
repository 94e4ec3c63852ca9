//! One validating pass over JSON text, without allocation.

use std::hint::cold_path;

use super::{Json, Kind, MAX_DEPTH, strings};

/// The offset at which the text stopped being JSON.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Stop(pub usize);

pub type Step<T = ()> = Result<T, Stop>;

impl Stop {
    const TOO_DEEP: Self = Self(usize::MAX);

    pub fn describe(self, text: &str) -> String {
        match self {
            Self::TOO_DEEP => format!("the JSON nests deeper than the limit of {MAX_DEPTH} levels"),
            Self(at) if at >= text.trim_end().len() => "the JSON ends early: the record is torn".into(),
            Self(at) => format!("invalid JSON at byte {} of the record", at + 1),
        }
    }
}

/// Every method that takes a value consumes exactly that value, or fails.
pub struct Cursor<'a> {
    text: &'a str,
    at: usize,
    /// How many more levels may open.
    room: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0, room: MAX_DEPTH }
    }

    /// Fails if anything but white space is left.
    pub fn finish(mut self) -> Step {
        self.peek();
        if self.at == self.text.len() { Ok(()) } else { Err(Stop(self.at)) }
    }

    #[inline(always)]
    fn byte(&self) -> u8 {
        if let Some(byte) = self.text.as_bytes().get(self.at) {
            return *byte;
        }
        cold_path();
        0
    }

    /// The first byte of what comes next, or 0 at the end.
    #[inline(always)]
    pub fn peek(&mut self) -> u8 {
        let byte = self.byte();
        if byte > b' ' {
            return byte;
        }
        cold_path();
        self.at = space_end(self.text.as_bytes(), self.at);
        self.byte()
    }

    #[inline(always)]
    fn eat(&mut self, byte: u8) -> bool {
        if self.byte() != byte {
            cold_path();
            if self.peek() != byte {
                return false;
            }
        }
        self.at += 1;
        true
    }

    #[inline(always)]
    fn expect(&mut self, byte: u8) -> Step {
        if self.eat(byte) { Ok(()) } else { Err(Stop(self.at)) }
    }

    #[inline(always)]
    fn slice(&self, start: usize, end: usize) -> &'a str {
        debug_assert!(self.text.get(start..end).is_some());
        // SAFETY: callers pass offsets that the cursor has reached, in order. It only ever rests
        // beside an ASCII byte that it has read, so both are character boundaries within the text.
        unsafe { self.text.get_unchecked(start..end) }
    }

    /// From just past the opening quote.
    #[inline(always)]
    fn string(&mut self) -> Step<Json<'a>> {
        let start = self.at;
        let (end, escaped) = strings::end(self.text.as_bytes(), start)?;
        self.at = end + 1;
        Ok(Json::new(self.slice(start, end), if escaped { Kind::Escaped } else { Kind::Text }))
    }

    #[inline(always)]
    fn digits(&mut self) -> Step {
        let start = self.at;
        while self.byte().is_ascii_digit() {
            self.at += 1;
        }
        if self.at > start { Ok(()) } else { Err(Stop(start)) }
    }

    #[inline(always)]
    fn number(&mut self) -> Step {
        if self.byte() == b'-' {
            self.at += 1;
        }
        if self.byte() == b'0' {
            self.at += 1;
        } else {
            self.digits()?;
        }
        if self.byte() == b'.' {
            self.at += 1;
            self.digits()?;
        }
        if self.byte() | 0x20 == b'e' {
            self.at += 1;
            self.at += usize::from(matches!(self.byte(), b'+' | b'-'));
            self.digits()?;
        }
        Ok(())
    }

    #[inline(always)]
    fn word<const N: usize>(&mut self, word: &[u8; N]) -> Step {
        match self.text.as_bytes().get(self.at..).and_then(<[u8]>::first_chunk) {
            Some(found) if found == word => self.at += N,
            Some(_) => return Err(Stop(self.at)),
            None => return Err(Stop(self.text.len())),
        }
        Ok(())
    }

    /// Takes any value. Only strings are read in line: the dialects' code must fit the processor's caches.
    #[inline(always)]
    pub fn value(&mut self) -> Step<Json<'a>> {
        if self.byte() == b'"' {
            self.at += 1;
            return self.string();
        }
        self.other_value()
    }

    #[inline(never)]
    fn other_value(&mut self) -> Step<Json<'a>> {
        self.any_value()
    }

    #[inline(always)]
    fn any_value(&mut self) -> Step<Json<'a>> {
        let first = self.peek();
        let start = self.at;
        if first == b'"' {
            self.at += 1;
            return self.string();
        }
        let kind = match first {
            b'{' | b'[' => {
                self.at = container_end(self.text, start, self.room)?;
                if first == b'{' { Kind::Object } else { Kind::Array }
            }
            b'n' => return self.word(b"null").map(|()| Json::NULL),
            b't' => self.word(b"true").map(|()| Kind::Boolean)?,
            b'f' => self.word(b"false").map(|()| Kind::Boolean)?,
            _ => self.number().map(|()| Kind::Number)?,
        };
        Ok(Json::new(self.slice(start, self.at), kind))
    }

    /// [`Self::value`] as a call, for the places where its code would only crowd a hot loop.
    #[inline(always)]
    pub fn skip(&mut self) -> Step {
        self.at = value_end(self.text, self.at, self.room)?;
        Ok(())
    }

    /// Takes a whole number of at most seven digits. Otherwise takes nothing.
    #[inline(always)]
    pub fn small_integer(&mut self) -> Option<i64> {
        if let Some([b'0', b',' | b'}', ..]) = self.text.as_bytes().get(self.at..) {
            self.at += 1;
            return Some(0);
        }
        self.several_digits()
    }

    /// Reads all digits at once: a loop over them would mispredict on most counts.
    #[inline(never)]
    fn several_digits(&mut self) -> Option<i64> {
        const ONES: u64 = u64::MAX / 255;
        let first = self.peek();
        let word = u64::from_le_bytes(*self.text.as_bytes().get(self.at..)?.first_chunk()?);
        let digits = word ^ (ONES * u64::from(b'0'));
        let bits = ((digits.wrapping_add(ONES * 0x76) | digits) & (ONES * 0x80)).trailing_zeros() & !7;
        if !(8..64).contains(&bits)
            || matches!((word >> bits) as u8, b'.' | b'e' | b'E')
            || ((first == b'0') & (bits > 8))
        {
            return None;
        }
        self.at += bits as usize / 8;
        let pairs = ((digits << (64 - bits)).wrapping_mul(10 << 8 | 1) >> 8) & 0x00ff_00ff_00ff_00ff;
        let fours = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_ffff_0000_ffff;
        Some((fours.wrapping_mul(10_000 << 32 | 1) >> 32) as i64)
    }

    /// Takes a value. If it is an object, `member` must take the value of each key.
    #[inline(always)]
    pub fn object(&mut self, member: impl FnMut(&mut Self, &str) -> Step) -> Step {
        if self.open(b'{', b'}')? { self.other_members(member) } else { Ok(()) }
    }

    /// Takes a value. If it is an array, `item` must take each element.
    #[inline(always)]
    pub fn array(&mut self, mut item: impl FnMut(&mut Self) -> Step) -> Step {
        let mut more = self.open(b'[', b']')?;
        while more {
            item(self)?;
            more = self.more(b']')?;
        }
        Ok(())
    }

    /// Enters an array and takes its first two elements. [`Self::more`] goes on from there.
    #[inline(always)]
    pub fn pair(&mut self) -> Step<(Json<'a>, Json<'a>)> {
        self.expect(b'[')?;
        self.room = self.room.checked_sub(1).ok_or(Stop::TOO_DEEP)?;
        let first = self.any_value()?;
        self.expect(b',')?;
        Ok((first, self.value()?))
    }

    /// Enters a container that has something in it, or else takes the value.
    #[inline(always)]
    pub fn open(&mut self, open: u8, close: u8) -> Step<bool> {
        if !self.eat(open) {
            return self.skip().map(|()| false);
        }
        let inside = self.room.checked_sub(1).ok_or(Stop::TOO_DEEP)?;
        if self.peek() == close {
            self.at += 1;
            return Ok(false);
        }
        self.room = inside;
        Ok(true)
    }

    /// Moves on to a container's next entry, or leaves the container.
    #[inline(always)]
    pub fn more(&mut self, close: u8) -> Step<bool> {
        let byte = self.peek();
        if byte == b',' {
            self.at += 1;
            return Ok(true);
        }
        if byte != close {
            cold_path();
            return Err(Stop(self.at));
        }
        self.at += 1;
        self.room += 1;
        Ok(false)
    }

    #[inline(always)]
    pub fn is_at(&self, text: &str) -> bool {
        self.text.as_bytes().get(self.at..).is_some_and(|rest| rest.starts_with(text.as_bytes()))
    }

    /// Takes `text`, a quoted key and its colon, if it comes next.
    #[inline(always)]
    pub fn take_key(&mut self, text: &str) -> bool {
        let found = self.is_at(text);
        if found {
            self.at += text.len();
        }
        found
    }

    /// Takes the rest of an open object.
    #[inline(always)]
    pub fn other_members(&mut self, mut member: impl FnMut(&mut Self, &str) -> Step) -> Step {
        let mut unescaped;
        loop {
            let key = self.key()?;
            let mut name = key.written();
            if key.kind() == Kind::Escaped {
                cold_path();
                unescaped = strings::unescape(name);
                name = &unescaped;
            }
            member(self, name)?;
            if !self.more(b'}')? {
                return Ok(());
            }
        }
    }

    /// Like [`Self::object`], with the keys as they are written.
    #[inline(always)]
    pub(super) fn members(&mut self, mut member: impl FnMut(&mut Self, Json<'a>) -> Step) -> Step {
        let mut more = self.open(b'{', b'}')?;
        while more {
            let key = self.key()?;
            member(self, key)?;
            more = self.more(b'}')?;
        }
        Ok(())
    }

    #[inline(always)]
    fn key(&mut self) -> Step<Json<'a>> {
        self.expect(b'"')?;
        let key = self.string()?;
        self.expect(b':').map(|()| key)
    }

    /// Runs `read` on the object that comes next, and returns that object as well.
    #[inline(always)]
    pub fn spanning(&mut self, read: impl FnOnce(&mut Self) -> Step) -> Step<Json<'a>> {
        self.peek();
        let start = self.at;
        read(self)?;
        Ok(Json::new(self.slice(start, self.at), Kind::Object))
    }
}

#[inline(never)]
fn space_end(bytes: &[u8], mut at: usize) -> usize {
    while let Some(b' ' | b'\n' | b'\r' | b'\t') = bytes.get(at) {
        at += 1;
    }
    at
}

#[inline(never)]
fn value_end(text: &str, at: usize, room: usize) -> Step<usize> {
    let mut cursor = Cursor { text, at, room };
    cursor.any_value().map(|_| cursor.at)
}

/// Takes the cursor apart so that its position stays in a register.
#[inline(never)]
fn container_end(text: &str, at: usize, room: usize) -> Step<usize> {
    let mut cursor = Cursor { text, at, room };
    if cursor.byte() == b'{' {
        cursor.members(
            #[inline(always)]
            |cursor, _| cursor.any_value().map(drop),
        )?;
    } else {
        cursor.array(
            #[inline(always)]
            |cursor| cursor.any_value().map(drop),
        )?;
    }
    Ok(cursor.at)
}

/// [`Cursor::object`] for keys that usually come in a known order, with any of them left out.
///
/// Such a key costs one comparison, and the compiler resolves `member`'s match on it. The order is
/// only a hint: from the first key that departs from it, the object is read in the general way.
macro_rules! object_in_order {
    ($cursor:ident, $($usual:literal)+, |$inner:ident, $key:pat_param| $member:expr) => {'object: {
        if !$cursor.open(b'{', b'}')? {
            break 'object Ok(());
        }
        let mut member = $crate::json::as_member($cursor, #[cfg_attr(not(debug_assertions), inline(always))] |$inner, $key| $member);
        $(if $cursor.take_key(concat!('"', $usual, "\":")) {
            member($cursor, $usual)?;
            if !$cursor.more(b'}')? {
                break 'object Ok(());
            }
            $cursor.peek();
        } else {
            std::hint::cold_path();
        })+
        $cursor.other_members(member)
    }};
}
pub(crate) use object_in_order;

/// Gives a closure in [`object_in_order`] its signature.
#[inline(always)]
pub fn as_member<'a, F: FnMut(&mut Cursor<'a>, &str) -> Step>(_: &Cursor<'a>, member: F) -> F {
    member
}
