//! Follows a plan from its `account` column down to its tables, and each column's secrecy back up.
//!
//! Whatever is not understood here counts as made from everything that it reads.

use std::cell::Cell;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, JoinType};
use datafusion::logical_expr::expr::{Exists, InSubquery, SetComparison};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Distinct, Expr, Join, LogicalPlan, Operator, Subquery, TableScan, Window,
};

use super::lineage::by_name;
use super::{ACCOUNT, Lineage, Secrecy};
use crate::pipeline::Slot;

/// What ties a node's rows to the account of the output row that they go into.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Owner {
    /// The account is a function of this column.
    Assigned(usize),
    /// The account is a function of each row as a whole.
    Row,
    /// A join found this column equal to the account.
    Equal(usize),
    Nobody,
}

impl Owner {
    fn column(self) -> Option<usize> {
        match self {
            Self::Assigned(index) | Self::Equal(index) => Some(index),
            Self::Row | Self::Nobody => None,
        }
    }

    fn at(self, index: Option<usize>) -> Self {
        match (self, index) {
            (Self::Assigned(_), Some(index)) => Self::Assigned(index),
            (Self::Equal(_), Some(index)) => Self::Equal(index),
            _ => Self::Nobody,
        }
    }

    /// The same tie in `input`, where the owner's column is one of `values`.
    fn through(self, values: &[Expr], input: &DFSchema) -> Self {
        let Some(index) = self.column() else { return self };
        let Some(value) = values.get(index) else { return Self::Nobody };
        match (self, copied(value, input), &Vec::from_iter(value.column_refs())[..]) {
            (_, Some(index), _) => self.at(Some(index)),
            (Self::Assigned(_), _, [only]) => self.at(input.maybe_index_of_column(only)),
            (Self::Assigned(_), ..) => Self::Row,
            _ => Self::Nobody,
        }
    }
}

/// The column that `value` repeats, perhaps in another text type.
fn copied(value: &Expr, input: &DFSchema) -> Option<usize> {
    match value {
        Expr::Column(column) => input.maybe_index_of_column(column),
        Expr::Alias(alias) => copied(&alias.expr, input),
        Expr::Cast(cast) if cast.field.data_type().is_string() => copied(&cast.expr, input),
        _ => None,
    }
}

struct Flow {
    columns: Vec<Secrecy>,
    rows: Secrecy,
}

impl Flow {
    fn most(&self) -> Secrecy {
        self.columns.iter().copied().fold(self.rows, Secrecy::max)
    }

    fn chosen_by(self, secrecy: Secrecy) -> Self {
        Self { rows: self.rows.max(secrecy), ..self }
    }
}

struct Tracer<'a> {
    tables: &'a dyn Fn(&str) -> Lineage,
    is_reference: Cell<bool>,
}

/// `tables` knows the tables behind slots. Any other that `plan` reads is taken as outside records.
pub(crate) fn trace(plan: &LogicalPlan, tables: &dyn Fn(&str) -> Lineage) -> Lineage {
    let fields = plan.schema().fields();
    let account = fields.iter().position(|field| field.name() == ACCOUNT);
    let tracer = Tracer { tables, is_reference: Cell::new(account.is_none()) };
    let flow = tracer.flow(plan, account.map_or(Owner::Row, Owner::Assigned));
    let names = fields.iter().map(|field| field.name());
    let columns = names.zip(flow.columns).map(|(name, secrecy)| (name.clone(), secrecy.max(by_name(name))));
    Lineage { columns: columns.collect(), rows: Some(flow.rows), is_reference: tracer.is_reference.get() }
}

impl Tracer<'_> {
    fn flow(&self, plan: &LogicalPlan, owner: Owner) -> Flow {
        match plan {
            LogicalPlan::TableScan(scan) if scan.filters.is_empty() => self.scan(scan, owner),
            LogicalPlan::SubqueryAlias(alias) => self.flow(&alias.input, owner),
            LogicalPlan::Projection(select) => {
                let schema = select.input.schema();
                let input = self.flow(&select.input, owner.through(&select.expr, schema));
                let columns = select.expr.iter().map(|value| self.value([value], schema, &input));
                Flow { columns: columns.collect(), ..input }
            }
            LogicalPlan::Filter(filter) => {
                let input = self.flow(&filter.input, owner);
                let test = self.value([&filter.predicate], plan.schema(), &input);
                input.chosen_by(test)
            }
            LogicalPlan::Sort(sort) if sort.fetch.is_none() => {
                let input = self.flow(&sort.input, owner);
                let order = self.value(sort.expr.iter().map(|key| &key.expr), plan.schema(), &input);
                input.chosen_by(order)
            }
            LogicalPlan::Limit(limit) => self.flow(&limit.input, owner).chosen_by(Secrecy::Foreign),
            LogicalPlan::Distinct(Distinct::All(input)) => {
                let input = self.flow(input, owner);
                Flow { rows: input.most(), ..input }
            }
            LogicalPlan::Union(union) => {
                let columns = vec![Secrecy::Own; plan.schema().fields().len()];
                union.inputs.iter().fold(Flow { columns, rows: Secrecy::Own }, |mut all, input| {
                    let input = self.flow(input, owner);
                    all.columns.iter_mut().zip(input.columns).for_each(|(all, one)| *all = one.max(*all));
                    all.chosen_by(input.rows)
                })
            }
            LogicalPlan::Unnest(unnest) => {
                let sources = &unnest.dependency_indices;
                let below = owner.column().map_or(owner, |index| owner.at(sources.get(index).copied()));
                let input = self.flow(&unnest.input, below);
                let lists = unnest.list_type_columns.iter().map(|(index, _)| input.columns[*index]);
                Flow {
                    columns: sources.iter().map(|index| input.columns[*index]).collect(),
                    rows: lists.fold(input.rows, Secrecy::max),
                }
            }
            LogicalPlan::Aggregate(groups) if !matches!(groups.group_expr[..], [Expr::GroupingSet(_)]) => {
                self.aggregate(groups, owner)
            }
            LogicalPlan::Window(window) => self.window(window, owner),
            LogicalPlan::Join(join) => self.join(join, owner),
            _ => self.unknown(plan),
        }
    }

    fn scan(&self, scan: &TableScan, owner: Owner) -> Flow {
        let table = match Slot::behind(scan) {
            Some(slot) => (self.tables)(&slot.table),
            None => Lineage::of_records(&scan.source.schema()),
        };
        self.is_reference.set(self.is_reference.get() && table.is_reference);
        let fields = scan.projected_schema.fields();
        let least = match owner {
            Owner::Assigned(_) | Owner::Row => Secrecy::Own,
            Owner::Equal(index) if fields[index].name() == ACCOUNT => Secrecy::Own,
            _ if table.is_reference => Secrecy::Reference,
            _ => Secrecy::Foreign,
        };
        Flow {
            columns: fields.iter().map(|field| table.column(field.name()).max(least)).collect(),
            rows: table.row_secrecy().max(least),
        }
    }

    fn aggregate(&self, groups: &Aggregate, owner: Owner) -> Flow {
        let schema = groups.input.schema();
        let below =
            if owner == Owner::Row { Owner::Nobody } else { owner.through(&groups.group_expr, schema) };
        let input = self.flow(&groups.input, below);
        let values = groups.group_expr.iter().chain(&groups.aggr_expr);
        let columns = values.map(|value| self.value([value], schema, &input)).collect();
        Flow { columns, rows: input.rows.max(self.value(&groups.group_expr, schema, &input)) }
    }

    fn window(&self, window: &Window, owner: Owner) -> Flow {
        let schema = window.input.schema();
        let below = match owner.column() {
            Some(index) if index >= schema.fields().len() => Owner::Nobody,
            _ => owner,
        };
        let mut input = self.flow(&window.input, below);
        let secrecy = |value: &Expr| {
            let is_owner =
                |key: &Expr| below.column().is_some_and(|index| copied(key, schema) == Some(index));
            let least = match &value.clone().unalias() {
                Expr::WindowFunction(call) if call.params.partition_by.iter().any(is_owner) => Secrecy::Own,
                _ => Secrecy::Foreign,
            };
            self.value([value], schema, &input).max(least)
        };
        let added: Vec<Secrecy> = window.window_expr.iter().map(secrecy).collect();
        input.columns.extend(added);
        input
    }

    fn join(&self, join: &Join, owner: Owner) -> Flow {
        if !matches!(join.join_type, JoinType::Inner | JoinType::Left | JoinType::Right | JoinType::Full) {
            return self.unknown(&LogicalPlan::Join(join.clone()));
        }
        let tests = || join.filter.iter().flat_map(split_conjunction);
        let written = tests().filter_map(|test| match test {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) => Some((&**left, &**right)),
            _ => None,
        });
        let pairs = join.on.iter().map(|(left, right)| (left, right)).chain(written);
        let pairs: Vec<_> = pairs.flat_map(|(one, other)| [(one, other), (other, one)]).collect();
        let equal = |index: usize, own: &LogicalPlan, other: &LogicalPlan| {
            let tied = pairs.iter().filter(|(one, _)| copied(one, own.schema()) == Some(index));
            let mut columns = tied.filter_map(|(_, column)| copied(column, other.schema()));
            columns.next().map_or(Owner::Nobody, Owner::Equal)
        };
        let width = join.left.schema().fields().len();
        let (left, right) = match owner.column() {
            Some(index) if index < width => (owner, equal(index, &join.left, &join.right)),
            Some(index) => (equal(index - width, &join.right, &join.left), owner.at(Some(index - width))),
            None => (owner, Owner::Nobody),
        };
        let (left, right) = (self.flow(&join.left, left), self.flow(&join.right, right));
        let both = Flow { columns: [left.columns, right.columns].concat(), rows: left.rows.max(right.rows) };
        let keys = join.on.iter().flat_map(|(left, right)| [left, right]);
        let test = self.value(keys.chain(tests()), &join.schema, &both);
        both.chosen_by(test)
    }

    fn unknown(&self, plan: &LogicalPlan) -> Flow {
        let inputs = plan.inputs().into_iter().map(|input| self.flow(input, Owner::Nobody).most());
        let is_constant = matches!(plan, LogicalPlan::EmptyRelation(_) | LogicalPlan::Values(_));
        let mut most =
            inputs.max().unwrap_or(if is_constant { Secrecy::Reference } else { Secrecy::Withheld });
        let walked = plan.apply_subqueries(|query| {
            most = most.max(self.unknown(query).rows);
            Ok(TreeNodeRecursion::Continue)
        });
        let most = walked.map_or(Secrecy::Withheld, |_| most);
        Flow { columns: vec![most; plan.schema().fields().len()], rows: most }
    }

    fn value<'a>(
        &self,
        values: impl IntoIterator<Item = &'a Expr>,
        schema: &DFSchema,
        input: &Flow,
    ) -> Secrecy {
        let mut most = Secrecy::Own;
        for value in values {
            let walked = value.apply(|part| {
                most = most.max(match part {
                    Expr::Column(column) => {
                        let index = schema.maybe_index_of_column(column);
                        index.and_then(|index| input.columns.get(index).copied()).unwrap_or(Secrecy::Withheld)
                    }
                    Expr::ScalarSubquery(Subquery { subquery, .. })
                    | Expr::Exists(Exists { subquery: Subquery { subquery, .. }, .. })
                    | Expr::InSubquery(InSubquery { subquery: Subquery { subquery, .. }, .. })
                    | Expr::SetComparison(SetComparison { subquery: Subquery { subquery, .. }, .. }) => {
                        self.flow(subquery, Owner::Nobody).most()
                    }
                    Expr::OuterReferenceColumn(..) => Secrecy::Withheld,
                    _ => Secrecy::Own,
                });
                Ok(TreeNodeRecursion::Continue)
            });
            most = walked.map_or(Secrecy::Withheld, |_| most);
        }
        most
    }
}
