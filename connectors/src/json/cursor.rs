//! One validating pass over JSON text, without allocation.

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
        self.text.as_bytes().get(self.at).copied().unwrap_or(0)
    }

    /// The first byte of what comes next, or 0 at the end.
    #[inline(always)]
    pub fn peek(&mut self) -> u8 {
        loop {
            let byte = self.byte();
            if byte > b' ' || !matches!(byte, b' ' | b'\n' | b'\r' | b'\t') {
                return byte;
            }
            self.at += 1;
        }
    }

    #[inline(always)]
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.byte() == byte || self.peek() == byte;
        if found {
            self.at += 1;
        }
        found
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
        Ok(Json { body: self.slice(start, end), kind: if escaped { Kind::Escaped } else { Kind::Text } })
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

    /// Takes any value.
    #[inline(always)]
    pub fn value(&mut self) -> Step<Json<'a>> {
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
        Ok(Json { body: self.slice(start, self.at), kind })
    }

    /// [`Self::value`] as a call, for the places where its code would only crowd a hot loop.
    #[inline(never)]
    pub fn skip(&mut self) -> Step {
        self.value().map(drop)
    }

    /// Takes a run of at most twelve digits that is a whole value. Otherwise takes nothing.
    #[inline(always)]
    pub fn small_integer(&mut self) -> Option<i64> {
        let first = self.peek();
        let start = self.at;
        let mut number = 0i64;
        while let digit @ 0..=9 = self.byte().wrapping_sub(b'0') {
            number = number.wrapping_mul(10).wrapping_add(digit.into());
            self.at += 1;
        }
        let longest = if first == b'0' { 1 } else { 12 };
        if (1..=longest).contains(&(self.at - start)) && !matches!(self.byte(), b'.' | b'e' | b'E') {
            return Some(number);
        }
        self.at = start;
        None
    }

    /// Takes a value. If it is an object, `member` must take the value of each key.
    #[inline(always)]
    pub fn object(&mut self, mut member: impl FnMut(&mut Self, &str) -> Step) -> Step {
        if self.peek() != b'{' {
            return self.skip();
        }
        let mut unescaped = String::new();
        self.members(
            #[inline(always)]
            |cursor, key| {
                let mut name = key.body;
                if key.kind == Kind::Escaped {
                    unescaped = strings::unescape(name);
                    name = &unescaped;
                }
                member(cursor, name)
            },
        )
    }

    /// Takes the object that comes next.
    #[inline(always)]
    pub(super) fn members(&mut self, mut member: impl FnMut(&mut Self, Json<'a>) -> Step) -> Step {
        self.sequence(
            b'}',
            #[inline(always)]
            |cursor| {
                cursor.expect(b'"')?;
                let key = cursor.string()?;
                cursor.expect(b':')?;
                member(cursor, key)
            },
        )
    }

    /// Takes a value. If it is an array, `item` must take each element.
    #[inline(always)]
    pub fn array(&mut self, item: impl FnMut(&mut Self) -> Step) -> Step {
        if self.peek() == b'[' { self.sequence(b']', item) } else { self.skip() }
    }

    #[inline(always)]
    fn sequence(&mut self, close: u8, mut item: impl FnMut(&mut Self) -> Step) -> Step {
        self.room = self.room.checked_sub(1).ok_or(Stop::TOO_DEEP)?;
        self.at += 1;
        if !self.eat(close) {
            loop {
                item(self)?;
                if !self.eat(b',') {
                    break;
                }
            }
            self.expect(close)?;
        }
        self.room += 1;
        Ok(())
    }

    /// Runs `read` on the object that comes next, and returns that object as well.
    #[inline(always)]
    pub fn spanning(&mut self, read: impl FnOnce(&mut Self) -> Step) -> Step<Json<'a>> {
        self.peek();
        let start = self.at;
        read(self)?;
        Ok(Json { body: self.slice(start, self.at), kind: Kind::Object })
    }
}

/// Takes the cursor apart so that its position stays in a register.
#[inline(never)]
fn container_end(text: &str, at: usize, room: usize) -> Step<usize> {
    let mut cursor = Cursor { text, at, room };
    if cursor.byte() == b'{' {
        cursor.members(
            #[inline(always)]
            |cursor, _| cursor.value().map(drop),
        )?;
    } else {
        cursor.sequence(
            b']',
            #[inline(always)]
            |cursor| cursor.value().map(drop),
        )?;
    }
    Ok(cursor.at)
}
