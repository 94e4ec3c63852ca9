//! What the server says of its SQL. Arrow's JDBC driver fails on any fact that it asks for and does not get.

use std::collections::BTreeMap;

use arrow_flight::sql::SqlInfo::*;
use arrow_flight::sql::metadata::{SqlInfoDataBuilder, XdbcTypeInfo, XdbcTypeInfoDataBuilder};
use arrow_flight::sql::{
    Nullable, Searchable, SqlNullOrdering, SqlSupportedCaseSensitivity, SqlSupportedTransaction, XdbcDataType,
};
use datafusion::functions::{core, datetime, math, string, unicode};
use datafusion::logical_expr::ScalarUDF;
use datafusion::sql::sqlparser::keywords::ALL_KEYWORDS;

use crate::serve::{Limits, MAX_SQL_BYTES};

#[rustfmt::skip]
pub fn dialect(limits: &Limits) -> SqlInfoDataBuilder {
    let mut facts = SqlInfoDataBuilder::new();
    for (name, text) in [
        (FlightSqlServerName, "Weir"), (FlightSqlServerVersion, env!("CARGO_PKG_VERSION")),
        (FlightSqlServerArrowVersion, arrow::ARROW_VERSION), (SqlIdentifierQuoteChar, "\""),
        (SqlSearchStringEscape, "\\"), (SqlExtraNameCharacters, ""), (SqlSchemaTerm, "schema"),
        (SqlProcedureTerm, "procedure"), (SqlCatalogTerm, "catalog"),
    ] {
        facts.append(name, text);
    }
    for name in [
        FlightSqlServerReadOnly, FlightSqlServerSql, FlightSqlServerCancel, FlightSqlServerBulkIngestion,
        SqlAllTablesAreSelectable, SqlSupportsColumnAliasing, SqlNullPlusNullIsNull,
        SqlSupportsTableCorrelationNames, SqlSupportsExpressionsInOrderBy, SqlSupportsOrderByUnrelated,
        SqlSupportsLikeEscapeClause, SqlCatalogAtStart, SqlCorrelatedSubqueriesSupported,
    ] {
        facts.append(name, true);
    }
    for name in [
        FlightSqlServerSubstrait, FlightSqlServerIngestTransactionsSupported, SqlDdlCatalog, SqlDdlSchema,
        SqlDdlTable, SqlSupportsDifferentTableCorrelationNames, SqlSupportsNonNullableColumns,
        SqlSupportsIntegrityEnhancementFacility, SqlSelectForUpdateSupported, SqlStoredProceduresSupported,
        SqlMaxRowSizeIncludesBlobs, SqlTransactionsSupported, SqlDataDefinitionCausesTransactionCommit,
        SqlDataDefinitionsInTransactionsIgnored, SqlBatchUpdatesSupported, SqlSavepointsSupported,
        SqlNamedParametersSupported, SqlLocatorsUpdateCopy, SqlStoredFunctionsUsingCallSyntaxSupported,
    ] {
        facts.append(name, false);
    }
    for (name, number) in [
        (FlightSqlServerTransaction, SqlSupportedTransaction::None as i32),
        (FlightSqlServerStatementTimeout, i32::try_from(limits.time.as_millis()).unwrap_or(i32::MAX)),
        (SqlIdentifierCase, SqlSupportedCaseSensitivity::SqlCaseSensitivityLowercase as i32),
        (SqlQuotedIdentifierCase, SqlSupportedCaseSensitivity::SqlCaseSensitivityUnknown as i32),
        (SqlNullOrdering, SqlNullOrdering::SqlNullsSortedHigh as i32),
        // The rest are bit masks over the protocol's enumerations.
        (SqlSupportedGroupBy, 0b11), (SqlSupportedGrammar, 0b1), (SqlAnsi92SupportedLevel, 0b1),
        (SqlOuterJoinsSupportLevel, 0b110), (SqlSchemasSupportedActions, 0), (SqlCatalogsSupportedActions, 0),
        (SqlSupportedPositionedCommands, 0), (SqlSupportedSubqueries, 0b1111), (SqlSupportedUnions, 0b11),
        (SqlSupportedTransactionsIsolationLevels, 0b1),
        (SqlSupportedResultSetTypes, 0b10), (SqlSupportedConcurrenciesForResultSetForwardOnly, 0b10),
    ] {
        facts.append(name, number);
    }
    // None. The JDBC driver reads this one as a long.
    facts.append(SqlDefaultTransactionIsolation, 0_i64);
    // Zero stands for no limit.
    for name in SqlMaxBinaryLiteralLength as u32..=SqlMaxUsernameLength as u32 {
        if name != SqlMaxRowSizeIncludesBlobs as u32 {
            facts.append(name, if name == SqlMaxStatementLength as u32 { MAX_SQL_BYTES as i64 } else { 0 });
        }
    }
    let names = |functions: Vec<std::sync::Arc<ScalarUDF>>| Vec::from_iter(functions.iter().map(|f| f.name().to_owned()));
    facts.append(SqlNumericFunctions, names(math::functions()));
    facts.append(SqlStringFunctions, names([string::functions(), unicode::functions()].concat()));
    facts.append(SqlDatetimeFunctions, names(datetime::functions()));
    facts.append(SqlSystemFunctions, names(core::functions()));
    facts.append(SqlKeywords, ALL_KEYWORDS);
    facts.append(SqlSupportsConvert, BTreeMap::<i32, Vec<i32>>::new());
    facts
}

pub fn types() -> XdbcTypeInfoDataBuilder {
    let mut types = XdbcTypeInfoDataBuilder::new();
    for (name, data_type, column_size, quote) in [
        ("BOOLEAN", XdbcDataType::XdbcBit, Some(1), None),
        ("INTEGER", XdbcDataType::XdbcInteger, Some(10), None),
        ("BIGINT", XdbcDataType::XdbcBigint, Some(19), None),
        ("DECIMAL", XdbcDataType::XdbcDecimal, Some(38), None),
        ("DOUBLE", XdbcDataType::XdbcDouble, Some(15), None),
        ("VARCHAR", XdbcDataType::XdbcVarchar, None, Some("'")),
        ("DATE", XdbcDataType::XdbcDate, Some(10), Some("'")),
        ("TIMESTAMP", XdbcDataType::XdbcTimestamp, Some(29), Some("'")),
    ] {
        types.append(XdbcTypeInfo {
            type_name: name.into(),
            literal_prefix: quote.map(Into::into),
            literal_suffix: quote.map(Into::into),
            nullable: Nullable::NullabilityNullable,
            searchable: Searchable::Full,
            case_sensitive: data_type == XdbcDataType::XdbcVarchar,
            sql_data_type: data_type,
            data_type,
            column_size,
            ..XdbcTypeInfo::default()
        });
    }
    types
}
