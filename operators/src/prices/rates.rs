//! The things a call is charged for, and a price for each.

use std::ops::{Index, IndexMut};

use arrow::datatypes::i256;
use weir_engine::money;

/// Dollars for one unit, at the money type's scale, so that a count times a rate is exact.
pub(super) type Rate = u64;

/// Something with a rate of its own. A call's tokens are divided among these without overlap.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Unit {
    Input,
    CacheRead,
    CacheWrite,
    Output,
    CacheWrite1h,
    CacheWrite12h,
    Reasoning,
    InputAudio,
    InputImage,
    InputVideo,
    CacheReadAudio,
    CacheReadImage,
    OutputAudio,
    OutputImage,
    OutputVideo,
    WebSearch,
    FileSearch,
    /// A call that searched the web, however many times.
    GroundedCall,
    Request,
}

use Unit::*;

impl Unit {
    pub const COUNT: usize = 19;
    /// Every unit stands after its parent.
    #[rustfmt::skip]
    pub const ALL: [Self; Self::COUNT] = [
        Input, CacheRead, CacheWrite, Output, CacheWrite1h, CacheWrite12h, Reasoning,
        InputAudio, InputImage, InputVideo, CacheReadAudio, CacheReadImage,
        OutputAudio, OutputImage, OutputVideo, WebSearch, FileSearch, GroundedCall, Request,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Input => "input",
            CacheRead => "cache_read",
            CacheWrite => "cache_write",
            Output => "output",
            CacheWrite1h => "cache_write_1h",
            CacheWrite12h => "cache_write_12h",
            Reasoning => "reasoning",
            InputAudio => "input_audio",
            InputImage => "input_image",
            InputVideo => "input_video",
            CacheReadAudio => "cache_read_audio",
            CacheReadImage => "cache_read_image",
            OutputAudio => "output_audio",
            OutputImage => "output_image",
            OutputVideo => "output_video",
            WebSearch => "web_search",
            FileSearch => "file_search",
            GroundedCall => "grounded_call",
            Request => "request",
        }
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|unit| unit.name() == name)
    }

    /// The unit whose rate this one's moves with.
    pub(super) fn parent(self) -> Option<Self> {
        match self {
            CacheRead | CacheWrite | InputAudio | InputImage | InputVideo => Some(Input),
            CacheWrite1h | CacheWrite12h => Some(CacheWrite),
            CacheReadAudio | CacheReadImage => Some(CacheRead),
            Reasoning | OutputAudio | OutputImage | OutputVideo => Some(Output),
            Input | Output | WebSearch | FileSearch | GroundedCall | Request => None,
        }
    }

    /// This unit, then its parent, and so on.
    pub(super) fn lineage(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |unit| unit.parent())
    }

    pub fn is_token(self) -> bool {
        !matches!(self, WebSearch | FileSearch | GroundedCall | Request)
    }

    /// How many units a written price is for.
    pub fn lot(self) -> i128 {
        if self.is_token() { 1_000_000 } else { 1_000 }
    }

    /// The rate for a price per lot. None if it is negative or above about $18 a unit.
    pub(super) fn rate(self, per_lot: i128) -> Option<Rate> {
        (per_lot >= 0).then(|| Rate::try_from((per_lot + self.lot() / 2) / self.lot()).ok())?
    }

    pub(super) fn per_lot(self, rate: Rate) -> i128 {
        i128::from(rate) * self.lot()
    }
}

/// `rate × numerator / denominator`, rounded half up.
pub(super) fn scale(rate: Rate, numerator: impl Into<i128>, denominator: impl Into<i128>) -> Option<Rate> {
    let denominator = denominator.into();
    let product = i256::from_i128(rate.into()) * i256::from_i128(numerator.into());
    let rounded = (product + i256::from_i128(denominator / 2)).checked_div(i256::from_i128(denominator))?;
    Rate::try_from(rounded.to_i128()?).ok()
}

/// A rate for each unit that has one.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Rates([Option<Rate>; Unit::COUNT]);

impl Rates {
    pub fn from_fn(rate: impl FnMut(Unit) -> Option<Rate>) -> Self {
        Self(Unit::ALL.map(rate))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Unit, Rate)> {
        Unit::ALL.into_iter().filter_map(|unit| Some((unit, self[unit]?)))
    }

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// Tiers and regions multiply token rates and leave fees alone.
    pub fn with_tokens_times(&self, factor: i128) -> Self {
        Self::from_fn(
            |unit| if unit.is_token() { scale(self[unit]?, factor, money::ONE) } else { self[unit] },
        )
    }

    /// Adds the rates that price lists leave unsaid: pictures are billed as ordinary prompt tokens.
    pub fn with_implied(mut self) -> Self {
        if self[InputImage].is_none_or(|image| Some(image) == self[Input]) {
            self[CacheReadImage] = self[CacheReadImage].or(self[CacheRead]);
        }
        self[InputImage] = self[InputImage].or(self[Input]);
        self[InputVideo] = self[InputVideo].or(self[Input]);
        self
    }
}

impl Index<Unit> for Rates {
    type Output = Option<Rate>;

    #[inline]
    fn index(&self, unit: Unit) -> &Option<Rate> {
        &self.0[unit as usize]
    }
}

impl IndexMut<Unit> for Rates {
    fn index_mut(&mut self, unit: Unit) -> &mut Option<Rate> {
        &mut self.0[unit as usize]
    }
}
