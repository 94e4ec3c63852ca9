//! Arrow columns built in place. Only values are written: nulls and zeros are the gaps between them.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::builder::{NullBufferBuilder, StringBuilder, make_view};
use arrow::array::{ArrayRef, BooleanArray, MapArray, PrimitiveArray, StringViewArray, StructArray};
use arrow::buffer::{BooleanBuffer, Buffer, MutableBuffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow::datatypes::{ArrowNativeType, ArrowPrimitiveType, DataType};
use arrow::error::ArrowError;

/// One run of zero bytes that stands for every column without values.
#[derive(Default)]
pub struct Zeros(Buffer);

impl Zeros {
    fn take<T: ArrowNativeType>(&mut self, count: usize) -> ScalarBuffer<T> {
        let bytes = count.max(1) * size_of::<T>();
        if self.0.len() < bytes {
            self.0 = MutableBuffer::from_len_zeroed(bytes).into();
        }
        ScalarBuffer::new(self.0.clone(), 0, count)
    }

    fn nulls(&mut self, rows: usize) -> NullBuffer {
        NullBuffer::new(BooleanBuffer::new(self.take::<u8>(rows.div_ceil(8)).into_inner(), 0, rows))
    }
}

#[derive(Default)]
pub struct Values<T: ArrowNativeType> {
    pub wanted: bool,
    /// Until the column first varies, it is `repeats` times `constant` and `values` is empty.
    constant: T,
    repeats: usize,
    values: Vec<T>,
    gaps: Vec<Range<usize>>,
    /// The values of an earlier batch in which the column never varied, for later ones to share.
    shared: Option<ScalarBuffer<T>>,
}

impl<T: ArrowNativeType> Values<T> {
    /// Rows must be set in order, each at most once.
    #[inline(always)]
    pub fn set(&mut self, row: usize, value: T) {
        if !self.wanted {
            return;
        }
        if self.repeats == row && self.constant == value {
            self.repeats += 1;
        } else if self.values.len() == row && row > 0 {
            self.values.push(value);
        } else {
            self.set_unusually(row, value);
        }
    }

    #[inline(never)]
    fn set_unusually(&mut self, row: usize, value: T) {
        if row == 0 {
            (self.constant, self.repeats) = (value, 1);
        } else {
            self.fill_to(row);
            self.values.push(value);
        }
    }

    fn fill_to(&mut self, row: usize) {
        if self.values.is_empty() {
            self.values.resize(std::mem::take(&mut self.repeats), self.constant);
        }
        if self.values.len() < row {
            self.gaps.push(self.values.len()..row);
            self.values.resize(row, T::default());
        }
    }

    fn finish(&mut self, rows: usize, zeros: &mut Zeros) -> (ScalarBuffer<T>, Option<NullBuffer>) {
        if self.values.is_empty() && self.repeats == 0 {
            return (zeros.take(rows), Some(zeros.nulls(rows)));
        }
        if self.repeats == rows {
            self.repeats = 0;
            if self.constant == T::default() {
                return (zeros.take(rows), None);
            }
            let shared =
                self.shared.take().filter(|shared| shared.len() >= rows && shared[0] == self.constant);
            let shared = self.shared.insert(shared.unwrap_or_else(|| vec![self.constant; rows].into()));
            return (shared.slice(0, rows), None);
        }
        self.fill_to(rows);
        let mut nulls = NullBufferBuilder::new(rows);
        for gap in self.gaps.drain(..) {
            nulls.append_n_non_nulls(gap.start - nulls.len());
            nulls.append_n_nulls(gap.len());
        }
        nulls.append_n_non_nulls(rows - nulls.len());
        // A copy has no spare capacity, and leaves this vector warm for the next batch.
        let values = self.values.clone().into();
        self.values.clear();
        (values, nulls.finish())
    }

    pub fn array<P: ArrowPrimitiveType<Native = T>>(
        &mut self,
        rows: usize,
        gaps_are_zero: bool,
        zeros: &mut Zeros,
    ) -> PrimitiveArray<P> {
        let (values, nulls) = self.finish(rows, zeros);
        PrimitiveArray::new(values, nulls.filter(|_| !gaps_are_zero))
    }
}

impl Values<u8> {
    pub fn booleans(&mut self, rows: usize, zeros: &mut Zeros) -> ArrayRef {
        let (values, nulls) = self.finish(rows, zeros);
        Arc::new(BooleanArray::new(values.iter().map(|value| *value != 0).collect(), nulls))
    }
}

const INLINE_BYTES: usize = 12;
const BLOCK_BYTES: usize = 1 << 20;
const RECENT_SLOTS: usize = 256;

#[derive(Default)]
pub struct Texts {
    pub views: Values<u128>,
    full: Vec<Buffer>,
    block: Vec<u8>,
    /// Views into `block` by a hash of their text, so that a repeated string is stored once.
    recent: Vec<(u64, u128)>,
}

impl Texts {
    #[inline(always)]
    pub fn set(&mut self, row: usize, text: &str) {
        if self.views.wanted {
            let view = self.view(text.as_bytes());
            self.views.set(row, view);
        }
    }

    #[inline(always)]
    fn view(&mut self, text: &[u8]) -> u128 {
        let length = text.len() as u128;
        if text.len() > INLINE_BYTES {
            return self.stored(text);
        }
        // Two overlapping loads cover the text without a call to copy it.
        let bytes = if let (Some(head), Some(tail)) = (text.first_chunk(), text.last_chunk()) {
            u128::from(u64::from_le_bytes(*head))
                | u128::from(u64::from_le_bytes(*tail)) << (8 * (length - 8))
        } else if let (Some(head), Some(tail)) = (text.first_chunk(), text.last_chunk()) {
            (u64::from(u32::from_le_bytes(*head))
                | u64::from(u32::from_le_bytes(*tail)) << (8 * (length - 4)))
                .into()
        } else {
            text.iter().rev().fold(0, |bytes, byte| bytes << 8 | u32::from(*byte)).into()
        };
        bytes << 32 | length
    }

    #[inline(never)]
    fn stored(&mut self, text: &[u8]) -> u128 {
        let word = |bytes: Option<&[u8; 8]>| bytes.map_or(0, |bytes| u64::from_le_bytes(*bytes));
        let mixed = word(text.first_chunk()).rotate_left(29) ^ word(text.last_chunk()) ^ text.len() as u64;
        let slot = ((mixed ^ mixed >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as usize;
        if let Some(&(hash, view)) = self.recent.get(slot)
            && hash == mixed
        {
            let (length, offset) = (view as u32 as usize, (view >> 96) as usize);
            if self.block.get(offset..offset + length) == Some(text) {
                return view;
            }
        }
        if self.block.len() >= BLOCK_BYTES {
            self.seal();
        }
        let view = make_view(text, self.full.len() as u32, self.block.len() as u32);
        self.block.extend_from_slice(text);
        if self.recent.is_empty() {
            self.recent.resize(RECENT_SLOTS, (0, 0));
        }
        self.recent[slot] = (mixed, view);
        view
    }

    fn seal(&mut self) {
        if !self.block.is_empty() {
            self.full.push(Buffer::from_vec(self.block.clone()));
            self.block.clear();
            self.recent.clear();
        }
    }

    pub fn array(&mut self, rows: usize, zeros: &mut Zeros) -> ArrayRef {
        self.seal();
        let (views, nulls) = self.views.finish(rows, zeros);
        let blocks = std::mem::take(&mut self.full);
        debug_assert!(StringViewArray::try_new(views.clone(), blocks.clone(), nulls.clone()).is_ok());
        // SAFETY: each view is zero, or was made by `view` from a `str` that it holds inline or that
        // lies at the stated place in `blocks`. Checking again would read every string a second time.
        Arc::new(unsafe { StringViewArray::new_unchecked(views, blocks, nulls) })
    }
}

pub struct Maps {
    /// Each row's number of entries.
    pub sizes: Values<i32>,
    keys: StringBuilder,
    values: StringBuilder,
}

impl Default for Maps {
    fn default() -> Self {
        let empty = || StringBuilder::with_capacity(0, 0);
        Self { sizes: Values::default(), keys: empty(), values: empty() }
    }
}

impl Maps {
    /// Adds to the row in progress, which has `size` entries so far. The first of equal keys stands.
    pub fn insert(&mut self, size: &mut i32, key: &str, value: Option<&str>) {
        // Looking only so far back keeps a record with very many tags from taking quadratic time.
        let mut earlier = self.keys.offsets_slice().windows(2).rev().take((*size).min(256) as usize);
        let keys = self.keys.values_slice();
        if !earlier.any(|ends| &keys[ends[0] as usize..ends[1] as usize] == key.as_bytes()) {
            self.keys.append_value(key);
            self.values.append_option(value);
            *size += 1;
        }
    }

    pub fn array(
        &mut self,
        rows: usize,
        holds: &DataType,
        zeros: &mut Zeros,
    ) -> Result<ArrayRef, ArrowError> {
        let unexpected = || ArrowError::SchemaError("tags are not a map of text".into());
        let DataType::Map(entry, _) = holds else { return Err(unexpected()) };
        let DataType::Struct(fields) = entry.data_type() else { return Err(unexpected()) };
        let (sizes, nulls) = self.sizes.finish(rows, zeros);
        let offsets = match self.keys.offsets_slice() {
            [_] => OffsetBuffer::new(zeros.take(rows + 1)),
            _ => OffsetBuffer::from_lengths(sizes.iter().map(|size| *size as usize)),
        };
        let entries: Vec<ArrayRef> = vec![Arc::new(self.keys.finish()), Arc::new(self.values.finish())];
        let entries = StructArray::try_new(fields.clone(), entries, None)?;
        Ok(Arc::new(MapArray::try_new(Arc::clone(entry), offsets, entries, nulls, false)?))
    }
}
